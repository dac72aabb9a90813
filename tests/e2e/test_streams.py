"""Streams with no cluster: what each kind gives, wherever it is resumed and however it is dealt."""

import itertools
import json
import random
import types

import datasets
import pytest
import torch
from support import streams
from support.streams import KINDS, ROWS, WHOLE, Counter, ids_of
from torch import nn

import ballast
from ballast import _context, _packing
from ballast._loaders import Loaders
from ballast._streams import cursor, indexed
from ballast._streams.recipe import StreamRecipe
from ballast._streams.source import StreamSource
from ballast._values import Encoder, FilledDecoder

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return streams.write(tmp_path_factory.mktemp("streams"))


@pytest.fixture(autouse=True)
def _surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    monkeypatch.setattr(_context, "current", _context.Context(CPU))


class Job:
    """The workers' sources, called as the engine calls them."""

    def __init__(self, data, replicas, batch, passes=1):
        self.data, self.passes = data, passes
        self.settings = types.SimpleNamespace(
            replicas=replicas, global_batch=batch, steps=0, epochs=0
        )
        self.step = self.epoch = 0
        self.workers = [self.new_worker()]

    def new_worker(self):
        return StreamSource(Loaders([StreamRecipe(self.data, list, 7)], 0), self.settings)

    def regroup(self, survivors, newcomers):
        """Those get the state in the form that a checkpoint has."""
        encoder = Encoder(CPU)
        text = json.dumps(encoder.encode(self.workers[0].state_dict(), "state"))
        self.workers = survivors + [self.new_worker() for _ in range(newcomers)]
        for each in self.workers[len(survivors) :]:
            each.load_state_dict(FilledDecoder(encoder.tensors).decode(json.loads(text)))

    def read(self):
        replicas, count = self.settings.replicas, len(self.workers)
        hosted = [range(replicas * i // count, replicas * (i + 1) // count) for i in range(count)]
        reports = [
            worker.read(self.step, self.epoch, own.start, own.stop, replicas, self.passes)
            for worker, own in zip(self.workers, hosted, strict=True)
        ]
        ((total, self.ends_epoch),) = {worker.merge(reports) for worker in self.workers}
        made = [
            worker.make(self.step, self.epoch, replica, replicas, i, self.passes)
            for worker, own in zip(self.workers, hosted, strict=True)
            for replica in own
            for i in range(self.passes)
        ]
        assert sum(each.samples for each in made) == total
        return [each for one in made if one.samples for each in _packing.join(*one[:2])]

    def take_step(self):
        samples = self.read()
        for each in self.workers:
            each.advance()
        self.step, self.epoch = self.step + 1, self.epoch + self.ends_epoch
        return samples

    def take_epoch(self):
        samples = self.take_step()
        return samples if self.ends_epoch else samples + self.take_epoch()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_gives_the_undisturbed_samples_through_any_resume_and_resize(folder, kind):
    data = KINDS[kind](folder)
    for seed in range(2):
        draw = random.Random(f"{kind} {seed}")
        shape = draw.randint(1, 6), draw.randint(12, 17), draw.randint(1, 2)
        steady, disturbed, regroupings = Job(data, *shape), Job(data, *shape), 0
        while steady.step < 20:
            if draw.random() < 0.3:
                disturbed.read()  # A step that a fault cuts short.
            if draw.random() < 0.5:
                count = draw.randint(1, shape[0])
                kept = draw.sample(disturbed.workers, draw.randint(0, len(disturbed.workers)))[
                    :count
                ]
                disturbed.regroup(kept, count - len(kept))
                regroupings += 1
            assert repr(disturbed.take_step()) == repr(steady.take_step()), (shape, steady.step)
        assert regroupings > 0
        assert disturbed.epoch == steady.epoch


@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.parametrize("replicas", [1, 3, 7])
def test_each_epoch_has_every_sample_once(folder, kind, replicas):
    job = Job(WHOLE[kind](folder), replicas, 15)
    for _ in range(2):
        assert sorted(ids_of(job.take_epoch())) == list(range(ROWS))


@pytest.mark.parametrize("kind", ["one file", "json lines", "webdataset", "with state"])
def test_a_shuffled_stream_has_another_order_in_each_epoch(folder, kind):
    job = Job(WHOLE[kind](folder), 2, 10)
    assert ids_of(job.take_epoch()) != ids_of(job.take_epoch())


def test_fewer_shards_than_replicas_are_split_fairly(folder):
    job = Job(streams.hub(folder, "[01].parquet"), 4, 4)
    assert [sorted(ids_of(job.take_step())) for _ in range(8)] == [
        list(range(n, n + 4)) for n in range(0, 32, 4)
    ]
    assert job.epoch == 1


@pytest.mark.parametrize(
    "kind", ["packed", "tables", "concatenated", "first exhausted", "all exhausted"]
)
def test_one_replica_gets_what_the_library_gives_but_for_the_shuffle(folder, kind, monkeypatch):
    monkeypatch.setattr(datasets.IterableDataset, "shuffle", lambda self, **_: self)
    monkeypatch.setattr(random, "random", lambda: 0.5)
    data = KINDS[kind](folder)
    assert repr(Job(data, 1, 16).take_epoch()) == repr(list(data))


@pytest.mark.parametrize("shuffled", [False, True])
def test_take_and_skip_part_the_data_as_the_library_does(folder, shuffled):
    data = streams.hub(folder)
    data = data.shuffle(seed=0, buffer_size=8) if shuffled else data
    held_out = ids_of(data.take(30))
    job = Job(data.skip(30).shuffle(seed=1, buffer_size=5), 3, 9)
    for _ in range(2):
        assert sorted(ids_of(job.take_epoch()) + held_out) == list(range(ROWS))
    assert ids_of(Job(data.take(30), 1, 9).take_epoch()) == held_out


def test_a_rows_number_is_the_librarys_in_every_replica(folder):
    data = streams.hub(folder).add_column("label", list(range(ROWS)))
    rows = Job(data.filter(lambda _, i: i >= 10, with_indices=True), 3, 9).take_epoch()
    assert sorted((each["id"], each["label"]) for each in rows) == [(n, n) for n in range(10, ROWS)]


def test_random_draws_differ_between_replicas_epochs_and_laps(folder):
    noisy = streams.hub(folder).map(streams.noisy)
    short = streams.hub(folder, "1.parquet").map(streams.noisy)
    for data in (
        ballast.Stream(lambda replica, replicas: noisy.shard(replicas, replica)),
        ballast.Stream(lambda *_: KINDS["resampled"](folder)),
        noisy.skip(5),
        datasets.interleave_datasets([noisy, short], stopping_strategy="all_exhausted"),
    ):
        job = Job(data, 3, 9)
        draws = [each["noise"] for each in job.take_epoch() + job.take_epoch()]
        assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("change", ["fewer files", "another stage", "another buffer"])
def test_a_position_is_not_used_for_other_data(folder, change):
    job = Job(streams.hub(folder).shuffle(seed=0, buffer_size=8), 2, 6)
    job.take_step()
    job.data = {
        "fewer files": streams.hub(folder, "[0-3].parquet").shuffle(seed=0, buffer_size=8),
        "another stage": job.data.map(streams.noisy),
        "another buffer": streams.hub(folder).shuffle(seed=0, buffer_size=9),
    }[change]
    job.regroup([], 1)
    with pytest.raises(ballast.PermanentError, match=r"has changed from .*5 shards"):
        job.take_step()


def test_a_generator_that_is_run_again_says_what_that_cost(folder, monkeypatch):
    said = []
    monkeypatch.setattr("ballast._engine.warn", said.append)
    job = Job(streams.generated(folder), 1, 40)
    job.take_step()
    job.regroup([], 1)
    job.take_step()
    assert "replica 0 read 15 samples again to reach step 2" in said[-1]


def test_an_interleave_follows_its_probabilities(folder):
    data = streams.interleave(folder, probabilities=[0.2, 0.8], stopping_strategy="all_exhausted")
    job = Job(data, 2, 20)
    ids = ids_of(each for _ in range(50) for each in job.take_step())
    assert sum(n < 32 for n in ids) / len(ids) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("replicas", [2, 5])
def test_a_job_that_is_cut_into_other_replicas_keeps_its_streams(folder, replicas):
    steady, recut = (Job(WHOLE["mapped"](folder), 3, 10) for _ in range(2))
    for step in range(15):
        if step == 4:
            recut.settings.replicas = replicas
            recut.regroup([], 2)
        assert recut.take_step() == steady.take_step()


@pytest.mark.parametrize("kind", ["parquet", "json lines", "webdataset", "own"])
def test_a_resume_reads_no_more_at_the_end_of_a_stream_than_at_its_start(
    tmp_path, kind, monkeypatch
):
    """The work is counted. `./dev bench streams` times it."""
    from ballast._streams import readers

    streams.write(tmp_path, [1280] if kind == "parquet" else [20] * 64, row_group=20)
    read = []
    from_shards = readers.from_shards

    def counting(shard_at, segments_of, split):
        def whole(segment):
            return lambda skip: itertools.islice(
                (read.append(1) or x for x in segment(0)), skip, None
            )

        return from_shards(shard_at, lambda shard: [*map(whole, segments_of(shard))], split)

    class Ids(list):
        def __getitem__(self, index):
            read.append(1)
            return index

    monkeypatch.setattr(readers, "from_shards", counting)
    data = {
        "parquet": lambda: streams.hub(tmp_path).shuffle(seed=0, buffer_size=20).map(streams.noisy),
        "json lines": lambda: streams.hub(tmp_path, "*.jsonl").shuffle(0, None, 20, 2),
        "webdataset": lambda: streams.tars(tmp_path, shardshuffle=9).shuffle(20),
        "own": lambda: ballast.Stream(lambda *_: Counter(Ids(range(1280)))),
    }[kind]()
    job, costs = Job(data, 1, 10), []
    # The buffers, blocks and shards line up again after 16 steps.
    early, late = range(16, 32), range(96, 112)
    for step in range(late.stop):
        if step in early or step in late:
            job.regroup([], 1)
        read.clear()
        job.take_step()
        costs.append(len(read))
    assert 0 < sum(costs[step] for step in late) <= sum(costs[step] for step in early)


def train(data, **training):
    run = ballast.init(**{"global_batch": 6, "replicas": 3, "epochs": 1} | training)
    model = nn.Linear(1, 1)
    run.track(model=model)
    seen = []
    for step in run.steps(data):
        step.backward(lambda batch: model(batch["id"].float()[:, None]).mean())
        seen.append((step.epoch, step.index, step.samples, step.ends_epoch))
    return run, seen


@pytest.mark.parametrize("loader_workers", [0, 2])
def test_streams_that_end_at_different_steps_end_the_epoch_cleanly(loader_workers, capfd):
    data = ballast.Stream(lambda replica, _: ({"id": n} for n in range([0, 3, 8][replica])))
    run, seen = train(data, epochs=2, loader_workers=loader_workers)
    one_epoch = [(0, 4, False), (1, 3, False), (2, 2, False), (3, 2, True)]
    assert seen == [(epoch, *each) for epoch in (0, 1) for each in one_epoch]
    assert run.total_steps == 8
    said = capfd.readouterr().err
    assert said.count("some streams have ended") == 1
    assert said.count("cannot seek, because of a generator with no state_dict") == 1


def test_fit_over_uneven_streams_equals_plain_pytorch():
    rows = torch.randn(11, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    own = [rows[:0], rows[:3], rows[3:]]

    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()

    def loss(model, batch):
        return model(batch).square().mean()

    evaluated = []
    result = ballast.fit(
        model=network,
        data=ballast.Stream(lambda replica, _: iter(own[replica])),
        eval_data=ballast.Stream(lambda *_: iter(rows)),
        loss=loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        scheduler_interval="epoch",
        on_eval=lambda: evaluated.append(ballast.context().step),
        **{"global_batch": 6, "replicas": 3, "epochs": 2, "eval_every_epochs": 1},
        precision="float64",
    )
    plain = network()
    for rate, step in itertools.product([0.1, 0.05], range(4)):
        plain.zero_grad()
        loss(plain, torch.cat([each[2 * step : 2 * step + 2] for each in own])).backward()
        torch.optim.SGD(plain.parameters(), rate).step()
    torch.testing.assert_close(result.model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)
    assert evaluated == [4, 8]
    assert result.metrics["eval_count"] == 11
    assert result.metrics["eval_loss"] == pytest.approx(loss(plain.eval(), rows).item(), abs=1e-12)


def test_predict_takes_a_stream_and_a_loader_over_one(folder):
    run = ballast.init(global_batch=8, steps=1, loader_workers=2)
    data = streams.hub(folder)
    for each in (data, torch.utils.data.DataLoader(data, batch_size=3)):
        assert torch.cat(run.predict(each, lambda batch: batch["id"])).tolist() == [*range(ROWS)]


class Lagging(Counter):
    def __iter__(self):
        while self.next < len(self.ids):
            yield {"id": self.next}
            self.next += 1


class Unsaveable(Counter):
    def state_dict(self):
        return super().state_dict() | {"generator": random.Random()}


class Unseeded(streams.Stateless):
    def __iter__(self):
        return ({"id": n} for n in random.Random().sample(range(ROWS), ROWS))


SHARED = Counter(range(50))


def by_node(folder):
    return streams.split_by_node(folder, 0, 2)


REFUSED = {
    "can be read only once": lambda _: ({"id": n} for n in range(9)),
    "is a set": lambda _: {1, 2},
    "takes a function of": lambda _: ballast.Stream([1]),
    "must return an iterable, not int": lambda _: ballast.Stream(lambda *_: 3),
    "must return a new Counter": lambda _: ballast.Stream(lambda *_: SHARED),
    "cannot be copied": lambda _: Counter(each for each in "a"),
    "data is empty": lambda _: ballast.Stream(lambda *_: []),
    "up to date before each `yield`": lambda _: Lagging(range(50)),
    "other samples each time": lambda _: Unseeded(),
    "has the splits train. Give one": lambda folder: datasets.IterableDatasetDict(
        train=streams.hub(folder)
    ),
    "with a Cached stage": lambda folder: streams.tars(folder, shardshuffle=0).mcached(),
    "state/generator is a Random": lambda _: Unsaveable(range(50)),
    "cannot follow context..\\.step": lambda _: ballast.Stream(lambda *_: [ballast.context().step]),
    "shuffle has no seed": lambda folder: streams.hub(folder).shuffle(),
    "already split by node": by_node,
    "with `batched`": lambda folder: streams.tars(folder, shardshuffle=0).batched(4),
    "test_streams.by_node over its shards": lambda folder: streams.tars(
        folder, shardshuffle=0, nodesplitter=by_node
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_stream_that_would_lose_samples_is_refused_by_its_cause(folder, message):
    with pytest.raises(ballast.PermanentError, match=message):
        train(REFUSED[message](folder))


@pytest.mark.parametrize(
    ("training", "message"),
    [({"epochs": 1.5}, "whole numbers"), ({"schedule": {"kind": "cosine"}}, "needs `steps`")],
)
def test_settings_that_need_a_length_are_refused(training, message):
    with pytest.raises(ballast.PermanentError, match=message):
        train(Counter(range(9)), **training)


def test_the_length_of_a_run_in_epochs_is_not_made_up():
    run = ballast.init(global_batch=2, epochs=1)
    with pytest.raises(ballast.PermanentError, match="`batches` chooses"):
        run.steps(Counter(range(9)), batches=lambda *_: [0, 1])
    steps = run.steps(Counter(range(9)))
    with pytest.raises(ballast.PermanentError, match="Give the job `steps`"):
        run.total_steps  # noqa: B018
    with pytest.raises(TypeError):
        len(steps)


def test_an_endless_stream_is_refused_for_evaluation(monkeypatch):
    monkeypatch.setattr(indexed, "MOST_SAMPLES", 100)
    run = ballast.init(global_batch=2, steps=1)
    with pytest.raises(ballast.PermanentError, match="never ends"):
        run.predict(ballast.Stream(lambda *_: itertools.count()), len)


def test_a_stream_to_evaluate_on_that_has_grown_is_named():
    run, rows = ballast.init(global_batch=2, steps=1), [1, 2, 3]
    data = ballast.Stream(lambda *_: iter(rows))
    assert sum(run.predict(data, len)) == 3
    rows.append(4)
    with pytest.raises(ballast.PermanentError, match="had 3 samples"):
        run.predict(data, len)


def test_a_stream_that_has_shrunk_is_named():
    data = ballast.Stream(lambda *_: range(3))
    with pytest.raises(ballast.PermanentError, match="reached sample 5, and now ends after 3"):
        cursor.Cursor(data, 0, 1, 0, 0, cursor.Position(5))
