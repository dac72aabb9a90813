"""torch.compile with no cluster, in this process."""

import copy
import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import zoo
from support.marks import long_except
from support.scripts import tiny_script
from torch import nn
from torch._dynamo.utils import counters

import ballast
from ballast._speed.models import Gpt2

DATA = zoo.rows(50)
SETTINGS = {"global_batch": 14, "replicas": 4, "steps": 3, "precision": "float64", "shuffle": False}


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))
    counters.clear()


def compiled(target, **options):
    return torch.compile(target, **{"backend": "aot_eager"} | options)


def graphs():
    return counters["stats"]["unique_graphs"]


def fit(**arguments):
    usual = {"model": zoo.make, "data": DATA, "loss": zoo.loss, "optimizer": zoo.adam}
    return ballast.fit(**usual | SETTINGS | arguments)


def plainly(model):
    model = model.double()
    return zoo.train_plainly(model, DATA, 14, SETTINGS["steps"], zoo.adam(model))


def causes(result):
    manifest = json.loads((Path(result.checkpoint) / "manifest.json").read_text())
    return manifest.get("same_bits_ended_by", [])


class Net(nn.Module):
    def __init__(self, feature="batch_norm"):
        super().__init__()
        torch.manual_seed(7)
        self.first, self.middle, self.last = zoo.linear(), zoo.FEATURES[feature](), zoo.head()

    def forward(self, x):
        return self.last(self.middle(self.first(x).sin()))


def in_place():
    model = Net()
    model.compile(backend="aot_eager")
    return model


def in_blocks():
    model = Net()
    model.middle, model.last = compiled(model.middle), compiled(model.last)
    return model


WAYS = {
    "model": lambda: {"model": lambda: compiled(Net())},
    "in place": lambda: {"model": in_place},
    "blocks": lambda: {"model": in_blocks},
    "loss": lambda: {"model": Net, "loss": compiled(zoo.loss)},
    "loss and blocks": lambda: {"model": in_blocks, "loss": compiled(zoo.loss)},
}


@pytest.mark.parametrize("way", WAYS)
def test_batch_norm_equals_plain_pytorch_on_the_whole_batch(way):
    result = fit(**WAYS[way]())
    assert graphs() > 0
    assert causes(result) == []
    zoo.assert_close(result.model, plainly(Net()))
    saved = (Path(result.checkpoint) / "manifest.json").read_text()
    assert "middle.running_mean" in saved
    assert "_orig_mod" not in saved


@pytest.mark.parametrize("feature", long_except(zoo.FEATURES, "instance_norm", "checkpointing"))
def test_a_compiled_feature_equals_plain_pytorch(feature):
    result = fit(model=lambda: compiled(Net(feature)))
    assert graphs() > 0 or feature == "torchscript"  # Dynamo leaves its callers alone.
    assert causes(result) == []
    zoo.assert_close(result.model, plainly(Net(feature)))


class Spelled(nn.BatchNorm1d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return torch.ops.aten.batch_norm(x, self.weight, None, *statistics, True, 0.1, 1e-5, False)


def test_batch_norm_is_found_under_another_name_and_in_code_that_has_run_before():
    def make():
        model = Net()
        model.middle = Spelled(zoo.WIDTH)
        return model.double()

    loss = compiled(zoo.loss)
    torch.use_deterministic_algorithms(True)  # As in a pass, or its guards would not hold there.
    torch.set_autocast_cache_enabled(False)
    try:
        for rows in (3, 4):
            loss(make(), {"x": torch.ones(rows, 8).double(), "target": [torch.ones(rows).double()]})
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_autocast_cache_enabled(True)
    zoo.assert_close(fit(model=make, loss=loss).model, plainly(make()))


def test_gather_in_a_compiled_function_and_a_warm_up_that_leaves_no_trace():
    def train(wrap, warm_up):
        run = ballast.init(**SETTINGS, accumulation=2)
        model = zoo.make("batch_norm", "assigned_buffer")
        optimizer = zoo.adam(model)
        run.track(model=model, optimizer=optimizer)

        @wrap
        def loss(batch):
            return ballast.gather(F.dropout(model(batch["x"]), 0.3)).logsumexp(0).sum()

        if warm_up:
            run.warm_up(loss)
        counts = []
        for step in run.steps(DATA):
            counts.append(graphs())
            step.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return model, counts

    ours, counts = train(compiled, warm_up=True)
    assert counts[0] == graphs() > 0, "a step compiled what the warm-up had not"
    zoo.assert_close(ours, train(lambda function: function, warm_up=False)[0])


def test_a_warm_up_takes_nothing_from_streams_that_end_in_a_short_step(capfd):
    def train(wrap, warm_up):
        run = ballast.init(global_batch=8, replicas=4, epochs=1, precision="float64")
        model = wrap(Net())
        optimizer = zoo.adam(model)
        run.track(model=model, optimizer=optimizer)
        if warm_up:
            run.warm_up(lambda batch: zoo.loss(model, batch))
        samples = []
        for step in run.steps(ballast.Stream(lambda replica, count: DATA[:19][replica::count])):
            step.backward(lambda batch: zoo.loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            samples.append(step.samples)
        assert samples == [8, 8, 3]  # So the last replica runs on padding.
        return list(model.state_dict().values())

    zoo.assert_same_state(train(compiled, warm_up=True), train(lambda model: model, warm_up=False))
    assert graphs() > 0
    assert "warm-up failed" not in capfd.readouterr().err


class Sometimes(nn.Linear):
    def forward(self, x):
        for _ in range(2):
            if len(x) == 3:
                torch._dynamo.graph_break()
        return super().forward(x)


def test_giving_up_on_a_function_that_was_compiled_for_another_size_ends_the_promise():
    (found,) = causes(fit(model=lambda: compiled(Sometimes(zoo.WIDTH, 1))))
    assert "gave up on forward in test_compile_alone.py" in found


def test_a_warm_up_that_fails_is_told_of_and_changes_nothing(capfd):
    run = ballast.init(**SETTINGS)
    model = Net()
    run.track(model=model)
    before = copy.deepcopy(model)
    run.warm_up(lambda batch: zoo.loss(model, batch) + batch["missing"])
    with pytest.raises(ballast.PermanentError, match="takes a function"):
        run.warm_up(3)
    for _ in run.steps(DATA):
        with pytest.raises(ballast.PermanentError, match="before the loop"):
            run.warm_up(print)
    assert "the warm-up failed, so a step will compile instead: KeyError" in capfd.readouterr().err
    zoo.assert_close(model, before)


class Telling(nn.Module):
    """In training, a graph break in its loop makes the compiler give up on it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([zoo.linear(), zoo.linear()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if self.training:
                torch._dynamo.graph_break()
        return x, torch.compiler.is_compiling()


def test_a_model_that_is_given_up_on_in_training_is_still_compiled_for_evaluation():
    run = ballast.init(**SETTINGS)
    model = compiled(Telling())
    run.track(model=model)
    in_training, in_evaluation = set(), set()

    def loss(batch):
        outputs, is_compiled = model(batch["x"])
        in_training.add(is_compiled)
        return outputs.mean()

    for step in run.steps(DATA):
        in_evaluation.update(run.predict(DATA[:4], lambda batch: model(batch["x"])[1]))
        step.backward(loss)
    assert (in_training, in_evaluation) == ({False}, {True})


def test_a_hook_that_is_added_later_runs():
    run = ballast.init(**SETTINGS)
    model = compiled(Net("frozen"))
    run.track(model=model)
    losses = []
    for step in run.steps(DATA):
        if step.number == 1:
            model.last.register_forward_hook(lambda _, __, output: output * 0)
        losses.append(step.backward(lambda batch: model(batch["x"]).square().mean()).item())
    assert losses[0] > 0 == losses[1]


def marking(model, batch):
    torch._dynamo.maybe_mark_dynamic(batch["x"], 0)
    return zoo.loss(model, batch)


def own_backend(graph, inputs):
    return graph.forward


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"loss": compiled(zoo.loss, dynamic=True)}, "has dynamic shapes"),
        ({"model": lambda: compiled(Net()), "loss": marking}, "has dynamic shapes"),
        ({"loss": compiled(zoo.loss, backend=own_backend)}, "back end own_backend"),
        (
            {
                "loss": compiled(
                    zoo.loss, options={"guard_filter_fn": lambda all: [True] * len(all)}
                )
            },
            "guard_filter_fn",
        ),
    ],
)
def test_an_option_that_ends_the_promise_is_named(arguments, cause):
    (found,) = causes(fit(**arguments))
    assert cause in found


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (lambda: torch._dynamo.config.patch(recompile_limit=1), "recompile_limit for loss in zoo"),
        (lambda: torch.compiler.set_stance("eager_on_recompile"), "stance eager_on_recompile"),
    ],
)
def test_a_setting_that_ends_the_promise_is_named(setting, cause):
    with setting():
        (found,) = causes(fit(loss=compiled(zoo.loss)))
    assert cause in found


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mode": "max-autotune"}, ["torch.compile's max_autotune picks kernels by timing them"]),
        ({"mode": "reduce-overhead"}, []),
    ],
)
def test_inductors_modes(options, expected, capfd):
    assert causes(fit(loss=torch.compile(zoo.loss, **options), global_batch=16)) == expected
    assert "CUDA graphs are refused" in capfd.readouterr().err


def test_a_failure_that_is_suppressed_ends_the_promise(monkeypatch):
    def fail(*arguments, **options):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", fail)
    with torch._dynamo.config.patch(suppress_errors=True):
        found = causes(fit(loss=torch.compile(zoo.loss)))
    assert "failed for loss in zoo.py, which suppress_errors" in found[0]


def test_one_graph_is_served_without_batch_norm():
    result = fit(model=lambda: compiled(Net("instance_norm"), fullgraph=True))
    zoo.assert_close(result.model, plainly(Net("instance_norm")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fullgraph": True}, "Take out fullgraph=True"),
        ({"backend": "cudagraphs"}, "back end cudagraphs is refused"),
    ],
)
def test_what_cannot_be_served_is_refused(options, message):
    with pytest.raises(ballast.PermanentError, match=message):
        fit(model=lambda: compiled(Net(), **options))


def test_compiled_autograd_is_refused():
    refusal = pytest.raises(ballast.PermanentError, match="compiled_autograd is refused")
    with torch._dynamo.config.patch(compiled_autograd=True), refusal:
        fit(loss=compiled(zoo.loss))


def test_a_layer_that_is_not_tracked_is_named_through_a_graph():
    stray = zoo.linear().double()
    with pytest.raises(ballast.PermanentError, match="registered nowhere"):
        fit(loss=compiled(lambda model, batch: model(stray(batch["x"])).mean()))


@pytest.mark.parametrize("way", ["model", "loss"])
def test_a_job_of_numerics_1_is_not_compiled(way, capfd):
    result = fit(**WAYS[way](), numerics=1)
    assert graphs() == 0
    assert "--set training.numerics=2" in capfd.readouterr().err
    assert causes(result) == []
    expected = fit(model=Net, numerics=1).model.state_dict()
    torch.testing.assert_close(result.model.state_dict(), expected, rtol=0, atol=0)


def test_the_compiler_may_be_first_imported_in_a_pass(tmp_path):
    before = """
        def loss(model, batch):
            assert "torch._dynamo" not in sys.modules
            return compile(model, backend="aot_eager", fullgraph=True)(batch).mean()
        from torch import compile
    """
    spec = tiny_script(
        tmp_path,
        before,
        model="lambda: nn.BatchNorm1d(1)",
        loss="loss",
        optimizer="{'kind': 'sgd', 'lr': 0.1}",
        steps=1,
    )
    ended = subprocess.run(spec["command"], capture_output=True, text=True, check=False)
    assert "Take out fullgraph=True" in ended.stderr


def test_the_self_tests_model_is_compiled_although_it_is_ballasts_own_code():
    model = Gpt2(width=64, depth=1, length=4, words=8)
    batch = model.make_batch(2)
    fit(model=lambda: compiled(model), loss=lambda made, _: made(*batch), steps=1)
    assert graphs() > 0
