"""Loader processes, with no cluster: how far they read ahead, and what they hand over."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from support.cluster import until
from torch import nn

import ballast
from ballast._loaders import Loaders
from ballast._recipe import Recipe
from ballast._shared_memory import Reader, SharedFile, Writer

LOADERS = 8
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def home(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))


def train(data: Any, use: Callable[[Any], object], collate: Any = None, **training: Any) -> None:
    # These tests count the reads, to which an audit would add.
    usual = {"global_batch": 1, "replicas": 1, "shuffle": False, "audit_every_steps": 0}
    run = ballast.init(**usual | training)
    model = nn.Linear(1, 1)
    run.track(model=model)

    def loss(batch: Any) -> torch.Tensor:
        use(batch)
        return model(torch.ones(1)).sum()

    for step in run.steps(data, collate=collate):
        step.backward(loss)


class Meeting:
    """A `collate` that returns only once every loader is in it, and gives its process."""

    def __init__(self) -> None:
        self._barrier = FORK.Barrier(LOADERS, timeout=60)

    def __call__(self, samples: list[Any]) -> int:
        self._barrier.wait()
        return os.getpid()


@pytest.mark.parametrize(("replicas", "accumulation"), [(1, 1), (2, 2), (8, 2)])
def test_all_loaders_work_at_once(replicas: int, accumulation: int) -> None:
    pids: list[int] = []
    batch = replicas * accumulation
    cut = {"global_batch": batch, "replicas": replicas, "accumulation": accumulation}
    train(range(99), pids.append, Meeting(), steps=32 // batch, loader_workers=LOADERS, **cut)
    assert len(set(pids)) == LOADERS


def test_all_loaders_work_at_once_in_a_prediction() -> None:
    run = ballast.init(global_batch=1, replicas=1, steps=1, loader_workers=LOADERS)
    data = torch.utils.data.Subset(range(32), range(32))
    assert len(set(run.predict(data, lambda pid: pid, collate=Meeting()))) == LOADERS


def test_each_replicas_stream_has_a_loader_of_its_own() -> None:
    pids: list[int] = []
    data = ballast.Stream(lambda *_: iter(range(99)))
    cut = {"global_batch": LOADERS, "replicas": LOADERS}
    train(data, pids.append, Meeting(), steps=3, loader_workers=LOADERS, **cut)
    assert len(set(pids)) == LOADERS


@pytest.mark.parametrize("length", [{"steps": 20}, {"epochs": 2}])
def test_loaders_read_a_bounded_way_ahead_and_not_past_the_end(length: dict[str, int]) -> None:
    furthest, leads = FORK.Value("i", 0), []

    def collate(samples: list[Any]) -> int:
        with furthest.get_lock():
            furthest.value = max(furthest.value, ballast.context().step)
        return ballast.context().step

    def use(step: int) -> None:
        until(lambda: furthest.value >= min(step + 5, 19), "the loaders to read ahead")
        leads.append(furthest.value - step)

    train(range(10), use, collate, loader_workers=3, **length)
    assert leads == [5] * 15 + [4, 3, 2, 1, 0]


def varied(samples: list[int]) -> list[torch.Tensor]:
    """Of many layouts and types, and of sizes that grow and shrink."""
    values = torch.rand(2, 3, 4, 1 + 7 ** (samples[0] % 5))
    return [
        values,
        values.contiguous(memory_format=torch.channels_last),
        values[:, 1:, ::2].transpose(0, 2),
        values[0, 0, 0].expand(3, -1),
        values.bfloat16()[1],
        torch.complex(values, values).conj(),
        values > 0.5,
        values[:0],
        values.sum(),
    ]


def test_batches_are_the_same_with_any_number_of_loaders() -> None:
    def batches(loader_workers: int) -> list[torch.Tensor]:
        seen: list[torch.Tensor] = []
        train(range(99), seen.extend, varied, steps=20, loader_workers=loader_workers)
        return seen

    expected = batches(0)
    for count in (1, 3):
        seen = batches(count)
        torch.testing.assert_close(seen, expected, rtol=0, atol=0, check_stride=True)
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in seen)
        assert all(each.data_ptr() % 64 == 0 for each in seen)


def test_the_datas_fingerprint_is_the_same_with_a_loader() -> None:
    ballast.init(global_batch=1, replicas=1, steps=1)
    with contextlib.closing(Loaders([Recipe(range(9), varied)], 1)) as loaders:
        here = loaders.fingerprint(0, 9)
        loaders.start()
        assert loaders.fingerprint(0, 9) == here != ""


@pytest.mark.parametrize("loader_workers", [0, 2])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_write_to_a_batch_reaches_no_other_read(streamed: bool, loader_workers: int) -> None:
    reused, seen = torch.zeros(1), []
    run = ballast.init(
        global_batch=2,
        replicas=1,
        accumulation=2,
        steps=6,
        shuffle=False,
        loader_workers=loader_workers,
        audit_every_steps=0,
    )
    model = nn.Linear(1, 1)
    run.track(model=model)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        seen.append(batch.item())
        return model(batch.fill_(-1)).sum()

    data = ballast.Stream(lambda *_: iter(range(99))) if streamed else range(99)
    for step in run.steps(data, collate=lambda samples: reused.fill_(samples[0])):
        step.backward(loss)
        step.backward(loss)
    assert seen == [2 * step + i for step in range(6) for i in (0, 1, 0, 1)]


@pytest.fixture
def file() -> Iterator[SharedFile]:
    made = SharedFile()
    yield made
    made.close()


def test_shared_memory_follows_the_batches_that_are_in_use(file: SharedFile) -> None:
    writer, reader, size = Writer(file), Reader(file), 1 << 18

    def send(value: int) -> torch.Tensor:
        writer.release(reader.take_released())
        return reader.read(*writer.write([torch.full([size], value, dtype=torch.uint8)]))[0]

    def used() -> float:
        return os.fstat(file.descriptor).st_blocks * 512 / size

    lengths = set()
    kept = send(255)[1:]
    for _ in range(3):
        many = [send(i) for i in range(40)]
        assert all((each == i).all() for i, each in enumerate(many))
        assert used() >= 41
        del many
        for i in range(40):
            send(i)
        assert used() <= 4
        lengths.add(os.fstat(file.descriptor).st_size)
    assert len(lengths) == 1
    assert (kept == 255).all()
