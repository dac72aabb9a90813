"""Whatever saves restores: the values in `state`, and tensors of every dtype."""

import collections
import json
import math
import random
import warnings

import numpy as np
import pytest
import torch
from support.cluster import digest
from support.scripts import tiny_script

import ballast
from ballast._values import Decoder, Encoder

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")

CPU = torch.device("cpu")
ATOMS = [
    *(None, True, -7, 2**70, 0.1, -0.0, float("inf"), "", "é\ud83d/\0", "tensor", torch.bfloat16),
    *(np.float16(0.1), np.uint64(2**63), np.bool_(True), np.float32("-inf")),
]
# Each either restores or is refused.
ODD = [
    *(
        b"x",
        1j,
        range(2),
        np.complex64(1j),
        np.longdouble(1),
        np.datetime64("2020"),
        np.bytes_(b""),
    ),
    *(np.array(["a"]), np.array([None]), np.ma.array([1], mask=[True]), {torch.ones(()): 1}),
    *(torch.eye(2).to_sparse_csr(), torch.empty(2, device="meta"), collections.defaultdict()),
    collections.namedtuple("Pair", "a b")(1, 2),
]
ARRAYS = [
    *(torch.arange(6.0).view(2, 3).t(), torch.tensor(3), torch.ones(1).expand(4), torch.ones(0, 2)),
    *(np.arange(4).reshape(2, 2).T, np.array(1.5), np.arange(3)[::-1], np.arange(2, dtype=">f4")),
    *(np.str_("a"), float("nan"), torch.tensor([1j]).conj(), torch.eye(2).to_sparse()),
]


def some_key(dice, depth):
    if depth == 0 or dice.random() < 0.5:
        return dice.choice(ATOMS)
    return dice.choice([tuple, frozenset])(
        some_key(dice, depth - 1) for _ in range(dice.randrange(3))
    )


def some_value(dice, depth):
    if depth == 0:
        return dice.choice(ODD if dice.random() < 0.03 else ATOMS + ARRAYS)
    items = [some_value(dice, dice.randrange(depth)) for _ in range(dice.randrange(4))]
    keyed = {some_key(dice, 2): item for item in items}
    mappings = [keyed, collections.OrderedDict(keyed), collections.defaultdict(list, keyed)]
    return dice.choice(
        [items, tuple(items), collections.deque(items, 5), set(keyed), frozenset(keyed), *mappings]
    )


def round_trip(value):
    encoder, decoder = Encoder(CPU), Decoder(CPU)
    restored = decoder.decode(json.loads(json.dumps(encoder.encode(value, "state"))))
    for name, tensor in decoder.tensors.items():
        tensor.copy_(encoder.tensors[name.encode().decode()])
    return restored


def assert_same(restored, value):
    assert type(restored) is (str if isinstance(value, np.str_) else type(value))
    if torch.is_tensor(value) and value.is_sparse:
        torch.testing.assert_close(restored, value, rtol=0, atol=0)
    elif isinstance(value, torch.Tensor | np.ndarray):
        assert (restored.tolist(), restored.shape) == (value.tolist(), value.shape)
        assert getattr(restored.dtype, "name", restored.dtype) == getattr(
            value.dtype, "name", value.dtype
        )
    elif isinstance(value, dict):
        assert_same(list(restored.items()), list(value.items()))
    elif isinstance(value, list | tuple | collections.deque):
        for pair in zip(restored, value, strict=True):
            assert_same(*pair)
    else:
        assert restored == value or repr(restored) == repr(value) == "nan"


def test_whatever_is_saved_is_restored():
    dice, outcomes = random.Random(1), collections.Counter()
    for value in [*ODD, *(some_value(dice, 3) for _ in range(2000))]:
        try:
            Encoder(CPU).encode(value, "state")
        except ballast.PermanentError:
            outcomes["refused"] += 1
            continue
        assert_same(round_trip(value), value)
        outcomes["restored"] += 1
    assert outcomes["restored"] > 1500
    assert outcomes["refused"] > len(ODD)


def test_a_restored_tensor_is_described_as_the_original_was():
    """Or a new worker would seem to differ from its peers."""
    for value in (*ARRAYS, torch.ones(3, 8)[:, :4], torch.ones(3, 8).t()[:4]):
        assert Encoder(CPU).encode(round_trip(value), "x") == Encoder(CPU).encode(value, "x")


def test_a_frozenset_key_that_was_saved_as_a_set_is_restored():
    saved = {"dict": [[{"tuple": [{"set": [1]}]}, {"set": [{"set": [2]}]}]]}
    assert Decoder(CPU).decode(saved) == {(frozenset([1]),): {frozenset([2])}}


EVERY_DTYPE = """
    TRAINED = [torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble]
    HELD = [*TRAINED, torch.chalf, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64]
    HELD += [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
    HELD += [torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
    def make():
        model = nn.Module()
        model.trained = nn.ParameterList(torch.randn(5, dtype=each) for each in TRAINED)
        frozen = [nn.Parameter(torch.ones(3).to(each), False) for each in HELD]
        model.frozen = nn.ParameterList(frozen)
        for i, each in enumerate(HELD):
            model.register_buffer(f"buffer{i}", torch.ones(3).to(each))
        return model
    def loss(model, batch):
        return sum((each * batch.mean()).abs().square().sum().float() for each in model.trained)
"""


@pytest.mark.parametrize("optimizer", ["lambda m: torch.optim.SGD(m.trained, 0.1, 0.9)", None])
def test_every_dtype_gives_the_one_worker_bits(cluster, tmp_path, optimizer):
    spec = tiny_script(
        tmp_path,
        EVERY_DTYPE,
        model="make",
        loss="loss",
        optimizer=optimizer or {"kind": "adam", "eps": 1e-3},
        data="torch.arange(8.0) / 8",
        global_batch=4,
        replicas=4,
        ema_decay=0.5,
    )
    alone = cluster.train(spec | {"training": {"steps": 4}})
    assert math.isfinite(alone["metrics"]["grad_norm"])
    half = cluster.train(spec | {"workers": 2, "training": {"steps": 2}})
    assert digest(cluster.resume(half, 3, "training.steps=4")) == digest(alone)
