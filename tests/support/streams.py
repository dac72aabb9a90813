"""Streams of every kind, over files in a folder. A sample is or has its id, from 0 up to ROWS."""

import functools
import io
import json
import random
import tarfile

import torch

import ballast

SHARDS = [23, 9, 31, 17, 20]
ROWS = sum(SHARDS)


def write(folder, sizes=SHARDS, row_group=7):
    import pyarrow as pa
    import pyarrow.parquet as pq

    first = 0
    for i, size in enumerate(sizes):
        ids = range(first, first + size)
        first += size
        pq.write_table(pa.table({"id": ids}), folder / f"{i}.parquet", row_group_size=row_group)
        (folder / f"{i}.jsonl").write_text("".join(json.dumps({"id": n}) + "\n" for n in ids))
        with tarfile.open(folder / f"{i}.tar", "w") as tar:
            for n in ids:
                entry = tarfile.TarInfo(f"{n}.cls")
                entry.size = len(str(n))
                tar.addfile(entry, io.BytesIO(str(n).encode()))
    return folder


def hub(folder, pattern="*.parquet"):
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    files = sorted(map(str, folder.glob(pattern)))
    kind, cache = "json" if pattern.endswith("jsonl") else "parquet", str(folder / "cache")
    return datasets.load_dataset(
        kind, data_files=files, split="train", streaming=True, cache_dir=cache
    )


def tars(folder, **options):
    import webdataset

    return webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), **options)


def noisy(row):
    return {"noise": random.random()}


def noisy_batch(rows):
    return {"id": rows["id"][::-1], "noise": torch.rand(len(rows["id"])).tolist()}


def pack(rows):
    """Fewer rows come out than go in, and the last of a batch may be short."""
    return {"id": [rows["id"][i : i + 3] for i in range(0, len(rows["id"]), 3)]}


def interleave(folder, **options):
    import datasets

    parts = [
        hub(folder, "[01].parquet").shuffle(seed=1, buffer_size=6),
        hub(folder, "[234].parquet"),
    ]
    return datasets.interleave_datasets(parts, **options)


def concatenate(folder):
    import datasets

    return datasets.concatenate_datasets([hub(folder, "0.parquet"), hub(folder, "[1-4].parquet")])


def generate(starts):
    for start in starts:
        yield from ({"id": n, "noise": random.random()} for n in range(start, start + 25))


def generated(_):
    import datasets

    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"starts": [0, 25, 50, 75]})


def reverse_pairs(samples):
    for first in samples:
        yield from [each for each in (next(samples, None), first) if each is not None]


def web_splitter():
    import webdataset

    return webdataset.split_by_node


def web_sample(sample):
    return {"id": sample["cls"], "noise": random.random()}


class Counter(torch.utils.data.IterableDataset):
    def __init__(self, ids):
        self.ids, self.next, self.epoch = ids, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.next < len(self.ids):
            self.next += 1
            index = (self.next + self.epoch) % len(self.ids)
            yield {"id": self.ids[index], "noise": random.random()}

    def state_dict(self):
        return {"next": torch.tensor(self.next)}

    def load_state_dict(self, state):
        self.next = int(state["next"])


class Stateless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"id": n} for n in torch.randperm(ROWS).tolist())


def uneven(replica, replicas):
    """Later replicas have more, and the first has nothing if there are three or more."""
    return range(ROWS * replica**3 // replicas**3 if replica > 1 else 0, _end(replica, replicas))


def _end(replica, replicas):
    return 0 if replica == 0 and replicas > 2 else ROWS * (replica + 1) ** 3 // replicas**3


def shuffled_in_generator(replica, replicas):
    ids = list(range(ROWS))
    random.shuffle(ids)
    yield from ({"id": n} for n in ids[replica::replicas])


def split_by_node(folder, replica, replicas):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(hub(folder).shuffle(seed=2, buffer_size=5), replica, replicas)


# An epoch of these has each id once.
WHOLE = {
    "parquet": hub,
    "one file": lambda folder: hub(write_one(folder), "0.parquet").shuffle(seed=0, buffer_size=9),
    "json lines": lambda folder: hub(folder, "*.jsonl").shuffle(seed=0, buffer_size=16).map(noisy),
    "mapped": lambda folder: (
        hub(folder)
        .map(lambda row, i: {"place": i}, with_indices=True)
        .map(noisy_batch, batched=True, batch_size=5)
        .shuffle(seed=3, buffer_size=8)
        .filter(lambda row: row["id"] >= 0)
        .select_columns(["id", "noise", "place"])
    ),
    "packed": lambda folder: (
        hub(folder).shuffle(seed=3, buffer_size=8).map(pack, batched=True, batch_size=7)
    ),
    "tables": lambda folder: (
        hub(folder)
        .map(noisy)
        .with_format("arrow")
        .map(lambda table: table.take(list(range(len(table)))[::-1]), batched=True, batch_size=6)
        .with_format("torch")
    ),
    "interleaved": lambda folder: interleave(
        folder,
        probabilities=[0.3, 0.7],
        seed=4,
        stopping_strategy="all_exhausted_without_replacement",
    ),
    "concatenated": concatenate,
    "generated": lambda folder: generated(folder).shuffle(seed=0, buffer_size=10),
    "split by node": lambda folder: ballast.Stream(functools.partial(split_by_node, folder)),
    "webdataset": lambda folder: tars(folder, shardshuffle=9).shuffle(12).decode().map(web_sample),
    "webdataset with a stage of its own": lambda folder: (
        tars(folder, shardshuffle=False).decode().compose(reverse_pairs).map(web_sample)
    ),
    "webdataset split by node": lambda folder: ballast.Stream(
        lambda *_: (
            tars(folder, shardshuffle=9, nodesplitter=web_splitter()).decode().map(web_sample)
        )
    ),
    "with state": lambda _: Counter(range(ROWS)),
    "uneven with state": lambda _: ballast.Stream(lambda *place: Counter(uneven(*place))),
    "stateless": lambda _: Stateless(),
    "generator": lambda _: ballast.Stream(shuffled_in_generator),
}
KINDS = WHOLE | {
    "first exhausted": interleave,
    "all exhausted": lambda folder: interleave(folder, stopping_strategy="all_exhausted"),
    "skipped": lambda folder: hub(folder).skip(11).take(70).shuffle(seed=0, buffer_size=4),
    "shuffled and skipped": lambda folder: hub(folder).shuffle(seed=0, buffer_size=8).skip(11),
    "endless": lambda folder: hub(folder, "[01].parquet").shuffle(seed=0).repeat(None),
    "resampled": lambda folder: (
        tars(folder, resampled=True, shardshuffle=False).decode().map(web_sample).with_epoch(30)
    ),
}


def write_one(folder):
    one = folder / "one"
    if not one.exists():
        one.mkdir()
        write(one, [ROWS])
    return one


def ids_of(samples):
    return [n for each in samples for n in torch.as_tensor(each["id"]).flatten().tolist()]
