import collections
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import ballast
from ballast import TokenDataset


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def write(name, start, stop, dtype=np.uint16):
    np.arange(start, stop).astype(dtype).tofile(name)
    return name


def rows(data):
    return [data[i].tolist() for i in range(len(data))]


def test_samples_follow_the_files_and_span_no_two():
    write("b.bin", 60000, 60005), write("a.bin", 0, 7), write("empty.bin", 0, 0)
    data = TokenDataset("*.bin", 3)
    assert rows(data) == [[0, 1, 2], [3, 4, 5], [60000, 60001, 60002]]
    assert data[-1].dtype == torch.int64
    assert len(list(data)) == 3
    assert rows(TokenDataset(["a.bin"], np.int64(3), stride=2)) == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]


@pytest.mark.parametrize("dtype", ["uint32", np.int32, torch.int32])
def test_a_dtype_may_be_spelt_in_any_way(dtype):
    write("a [1].bin", 70000, 70002, np.int32)
    assert rows(TokenDataset("a [1].bin", 2, dtype=dtype)) == [[70000, 70001]]


def test_the_header_of_a_npy_file_is_not_read_as_tokens(tmp_path):
    np.save("a.npy", np.arange(6, dtype=np.int32).reshape(2, 3))
    (tmp_path / "a.npy").rename("renamed.bin")
    assert rows(TokenDataset(tmp_path / "renamed.bin", 3)) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ballast.PermanentError, match="holds int32, not uint16"):
        TokenDataset("renamed.bin", 3, "uint16")


def test_weights_hold_in_every_stretch_and_a_thinned_corpus_is_read_through():
    data = TokenDataset({write("big", 0, 900): 1, write("small", 1000, 1100): 3, "unused": 0}, 1)
    ids = [row[0] for row in rows(data)]
    assert len(ids) == 1000
    for start in range(0, 1000, 40):
        assert 8 <= sum(each < 1000 for each in ids[start : start + 40]) <= 12
    assert set(collections.Counter(each for each in ids if each >= 1000).values()) == {7, 8}

    run = ballast.init(global_batch=250, epochs=4, audit_every_steps=0)
    model, seen = nn.Linear(1, 1), []
    run.track(model=model)
    for step in run.steps(data):
        step.backward(lambda x: model(seen.append(x) or x.float()).mean())
    big = collections.Counter(each for each in torch.cat(seen).flatten().tolist() if each < 1000)
    assert (len(big), big.total()) == (900, 1000)


def test_a_billion_samples_are_shuffled_with_no_memory_for_their_order():
    for name in ("a.bin", "b.bin"):
        with open(name, "wb") as file:
            file.truncate(4 * 500_000_000)
    indices = []

    class Watched(TokenDataset):
        def __getitem__(self, index):
            indices.append(index)
            return super().__getitem__(index)

    run = ballast.init(global_batch=64, steps=2)
    model = nn.Linear(2, 1)
    run.track(model=model)
    tracemalloc.start()
    data = Watched(["a.bin", "b.bin"], 2, weights=[1, 2])
    steps = run.steps(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for step in steps:
        step.backward(lambda x: model(x.float()).mean())
    assert len(data) == 10**9
    assert peak < 2**20
    assert len({each * 10 // len(data) for each in indices[-128:]}) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"files": "missing*.bin"}, r"no token file at missing\*"),
        ({"files": "."}, "is a folder"),
        ({"files": []}, "no file of"),
        ({"files": "a.jsonl"}, "no flat file"),
        ({"sequence_length": 9}, "has the 9 tokens"),
        ({"sequence_length": 0}, "above 0"),
        ({"dtype": "uint32"}, "cut short or is not uint32"),
        ({"dtype": "float16"}, "integer dtype"),
        ({"dtype": "word"}, "integer dtype"),
        ({"weights": [1, 2]}, "each of 1 entries"),
        ({"files": ["a.bin", "a.bin"], "weights": [1, 1e-3]}, "none of the 6 samples"),
        ({"weights": [0]}, "not all 0"),
        ({"weights": [float("nan")]}, "needs a number"),
        ({"files": {"a.bin": 1}, "weights": [1]}, "not in both"),
    ],
)
def test_bad_input_is_named(arguments, message):
    write("a.bin", 0, 7), write("a.jsonl", 0, 8)
    with pytest.raises(ballast.PermanentError, match=message):
        TokenDataset(**{"files": "a.bin", "sequence_length": 2} | arguments)
