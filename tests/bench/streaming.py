"""Streams: how fast one is read, and how long it takes to resume."""

import io
import itertools
import json
import os
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

SHARDS = 20


def write(folder, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    tokens = np.random.default_rng(0).integers(50000, size=(rows, 128)).tolist()
    for i in range(SHARDS):
        pq.write_table(pa.table({"ids": tokens}), folder / f"{i}.parquet", row_group_size=1000)
        lines = [json.dumps({"ids": each}) for each in tokens]
        (folder / f"{i}.jsonl").write_text("\n".join(lines))
        with tarfile.open(folder / f"{i}.tar", "w") as tar:
            for n, line in enumerate(lines):
                entry = tarfile.TarInfo(f"{n}.json")
                entry.size = len(line)
                tar.addfile(entry, io.BytesIO(line.encode()))


def label(row):
    return {"length": len(row["ids"])}


def datasets_in(folder):
    import datasets
    import webdataset

    def hub(kind, suffix):
        files, cache = str(folder / f"*.{suffix}"), str(folder / "cache")
        data = datasets.load_dataset(
            kind, data_files=files, split="train", streaming=True, cache_dir=cache
        )
        return data.shuffle(seed=0, buffer_size=1000).map(label)

    tars = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=SHARDS)
    return {
        "Parquet": hub("parquet", "parquet"),
        "JSON lines": hub("json", "jsonl"),
        "WebDataset": tars.shuffle(1000).decode().to_tuple("json"),
    }


def timed(work):
    start = time.process_time()
    result = work()
    return result, time.process_time() - start


def measure(name, data, total):
    from ballast._streams.cursor import Cursor, Position

    def open_at(position):
        return Cursor(data, 0, 1, 0, 0, position)

    def read_through():
        cursor = open_at(Position())
        return [cursor.take(total // 100)[1] for _ in range(99)]

    positions, ours = timed(read_through)
    count = 99 * (total // 100)
    _, theirs = timed(lambda: sum(1 for _ in itertools.islice(data, count)))
    figures = {f"{name}: samples a second": {"ballast": count / ours, "peer": count / theirs}}
    for half, places in [("first", positions[4:49:5]), ("second", positions[54:99:5])]:
        seconds = [timed(lambda at=each: open_at(at))[1] for each in places]
        figures[f"{name}: resume in the {half} half, s"] = {"ballast": sum(seconds) / len(seconds)}
    return figures


def streams(bench):
    rows = bench.size(5000, 10)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), rows)
        figures = {}
        for name, data in datasets_in(Path(folder)).items():
            figures |= measure(name, data, SHARDS * rows)
        return figures
