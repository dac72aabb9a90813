"""A loop of the user's own with no cluster, in this process, against plain PyTorch."""

import contextvars
import copy
import itertools
import json
import random
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tqdm
from support import zoo
from support.scripts import script
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler, default_collate

import ballast

DATA = zoo.rows(50)
BATCH = 14


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))


def init(**training):
    usual = {
        "global_batch": BATCH,
        "replicas": 4,
        "steps": 5,
        "precision": "float64",
        "shuffle": False,
    }
    return ballast.init(**usual | training)


def whole(rows):
    batch = default_collate(rows)
    return {"x": batch["x"].double(), "target": [batch["target"][0].double()]}


class PlainStep:
    def __init__(self, number):
        self.number = number
        self.batch = whole(
            [DATA[i % len(DATA)] for i in range(number * BATCH, (number + 1) * BATCH)]
        )

    def backward(self, fn):
        loss = fn(self.batch)
        loss.backward()
        return loss


def assert_as_plain(make, body, optimize=zoo.adam, **training):
    """`body(step, model, optimizer, gather)` is one turn of the loop."""
    run = init(**training)
    model = make()
    expected = copy.deepcopy(model).double()
    optimizer = optimize(model)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(DATA):
        body(step, model, optimizer, ballast.gather)
    optimizer = optimize(expected)
    for number in range(5):
        body(PlainStep(number), expected, optimizer, lambda tensor: tensor)
    zoo.assert_close(model, expected)
    return model


def usual_body(step, model, optimizer, gather=None, loss=zoo.loss):
    step.backward(lambda batch: loss(model, batch))
    optimizer.step()
    optimizer.zero_grad()


def start(model=None, **training):
    run = init(**training)
    model = model or zoo.make("batch_norm")
    optimizer = zoo.adam(model)
    run.track(model=model, optimizer=optimizer)
    return run, model, optimizer


def saved(tmp_path):
    return [json.loads(each.read_text()) for each in tmp_path.glob("checkpoints/*/*/manifest.json")]


@pytest.mark.parametrize("feature", zoo.FEATURES)
def test_equals_plain_pytorch_on_the_whole_batch(feature):
    run, model, optimizer = start(zoo.make(feature))
    for step in run.steps(DATA):
        usual_body(step, model, optimizer)
    expected = zoo.make(feature).double()
    zoo.assert_close(model, zoo.train_plainly(expected, DATA, BATCH, 5, zoo.adam(expected)))


def test_it_ends_on_fits_digest(tmp_path):
    def make():
        return zoo.head(nn.BatchNorm1d(8), nn.Dropout(0.3))

    training = {
        "global_batch": 9,
        "replicas": 3,
        "steps": 4,
        "clip_grad_norm": 0.1,
        "ema_decay": 0.9,
    }
    training["schedule"] = {"kind": "cosine", "warmup_steps": 2}
    ballast.fit(model=make, data=DATA, loss=zoo.loss, optimizer=zoo.adam, **training)
    run, model = ballast.init(**training), make()
    optimizer = zoo.adam(model)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(DATA):
        usual_body(step, model, optimizer)
    first, second = saved(tmp_path)
    assert first["digest"] == second["digest"]
    assert first["progress"]["metrics"] == second["progress"]["metrics"]


def test_gradients_add_up_over_calls_and_steps():
    def body(step, model, optimizer, gather):
        step.backward(lambda batch: zoo.loss(model, batch))
        step.backward(lambda batch: model(batch["x"].clone().sin_()).mean())
        if step.number % 2:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    assert_as_plain(lambda: zoo.make("batch_norm", "unused"), body)


def test_each_call_gets_the_batch_afresh_and_its_own_random_numbers():
    run, model, _ = start(replicas=1, steps=1, audit_every_steps=0)
    seen = []

    def fn(batch):
        seen.append((batch["x"].sum().item(), torch.rand(()).item()))
        return model(batch["x"].zero_()).mean()

    for step in run.steps(DATA):
        step.backward(fn)
        step.backward(fn)
    assert seen[0][0] == seen[1][0] != 0
    assert seen[0][1] != seen[1][1]


def test_draws_in_the_loop_follow_the_step_and_not_the_replicas():
    def draws(replicas):
        run, model, _ = start(replicas=replicas, steps=2)
        seen = []
        for step in run.steps(DATA):
            seen += [torch.rand(()).item(), random.random(), np.random.rand()]
            step.backward(lambda batch: zoo.loss(model, batch) * random.random() * torch.rand(()))
            seen += [torch.rand(()).item(), random.random(), np.random.rand()]
        return seen

    assert draws(1) == draws(4)
    assert len(set(draws(4))) == 12


@pytest.mark.parametrize("group", [0, 1, 2])
def test_gather_gives_the_whole_batchs_negatives(group):
    def body(step, model, optimizer, gather):
        def fn(batch):
            first, second = gather(model(batch["x"])), gather(model(batch["x"].sin()))
            labels = gather(batch["target"][0] > 0)
            return F.cross_entropy(first @ second.T, torch.arange(BATCH)) + first[labels].mean()

        step.backward(fn)
        optimizer.step()
        optimizer.zero_grad()

    layers = [] if group else [nn.BatchNorm1d(8)]
    training = {"batch_norm_group": group} if group else {}
    assert_as_plain(lambda: nn.Sequential(zoo.linear(), *layers, nn.Tanh()), body, **training)


class Recorder:
    def __call__(self, module, inputs, output):
        self.output = output


class Leaving(nn.Module):
    """It leaves things on itself before a BatchNorm, and reads them after it."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.recorder = zoo.linear(), nn.BatchNorm1d(8), Recorder()
        self.first.register_forward_hook(self.recorder)
        self.outputs, self.named, self.passes, self.count = [], {}, 0, torch.zeros(())

    def forward(self, x):
        self.outputs.clear()
        self.hidden = self.named["hidden"] = self.first(x)
        self.outputs.append(self.hidden)
        self.passes += 1
        self.count += 1
        self.first.eval()
        normal = self.norm(self.hidden)
        left = self.hidden + self.named["hidden"] * self.outputs[-1] + self.recorder.output.sin()
        assert not self.first.training
        self.first.train()
        return (normal * left / self.passes / self.count.clone()).sum(1, keepdim=True)


def test_what_a_forward_pass_leaves_on_a_module_follows_the_turn():
    model = assert_as_plain(Leaving, usual_body)
    assert (model.passes, model.count, len(model.outputs)) == (5, 5, 1)


def test_a_functional_call_follows_the_turn():
    def loss(model, batch):
        doubled = {name: 2 * each for name, each in model.named_parameters()}
        return torch.func.functional_call(model, doubled, batch["x"]).square().mean()

    assert_as_plain(lambda: zoo.make("batch_norm"), lambda *given: usual_body(*given, loss=loss))


def test_the_function_sees_the_callers_settings_on_any_thread():
    run, model, _ = start(steps=1, precision="float32")
    variable, seen = contextvars.ContextVar("variable"), set()
    variable.set("set")

    def fn(batch):
        seen.add((variable.get(), model(batch["x"]).dtype))
        return zoo.loss(model, batch)

    for step in run.steps(DATA):
        with torch.autocast("cpu", torch.bfloat16):
            step.backward(fn)
            assert torch.is_autocast_enabled("cpu")
    assert seen == {("set", torch.bfloat16)}


def test_an_optimizer_with_a_closure():
    def optimize(model):
        return torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def body(step, model, optimizer, gather):
        def closure():
            optimizer.zero_grad()
            return step.backward(lambda batch: zoo.loss(model, batch))

        optimizer.step(closure)

    expected = assert_as_plain(lambda: zoo.make("batch_norm"), body, optimize)
    training = {
        "global_batch": BATCH,
        "replicas": 3,
        "steps": 5,
        "precision": "float64",
        "shuffle": False,
    }
    result = ballast.fit(
        model=lambda: zoo.make("batch_norm"),
        data=DATA,
        loss=zoo.loss,
        optimizer=optimize,
        **training,
    )
    zoo.assert_close(result.model, expected)


def test_sparse_adam_steps_just_the_rows_that_were_used():
    def loss(model, batch):
        assert model.weight.grad is None
        return (model((batch["x"][:, 0].abs() * 9).long()) * batch["x"].relu()).sum(1).mean()

    assert_as_plain(
        lambda: nn.Embedding(40, 8, sparse=True),
        lambda step, model, optimizer, _: (
            optimizer.zero_grad(),
            usual_body(step, model, optimizer, loss=loss),
        ),
        lambda model: torch.optim.SparseAdam(list(model.parameters())),
    )


def test_a_lazy_layer_is_drawn_alike_for_any_replicas():
    def train(replicas):
        run = init(replicas=replicas)
        model = nn.Sequential(
            nn.Dropout(0), nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(1)
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(DATA):
            usual_body(step, model, optimizer)
        return model

    zoo.assert_close(model := train(1), train(4))
    assert (type(model[1]), model[2].num_batches_tracked) == (nn.Linear, 5)


def test_a_step_that_is_not_finite_is_skipped_and_halves_the_loss_scale(tmp_path):
    run, model, optimizer = start(precision="float16", steps=3)
    before, skipped = None, []
    for step in run.steps(DATA):
        before = copy.deepcopy(model.state_dict())
        factor = float("inf") if step.number == 1 else 1e-3
        step.backward(lambda batch, factor=factor: zoo.loss(model, batch) * factor)
        step.backward(lambda batch: zoo.loss(model, batch) * 1e-3)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        skipped.append(step.skipped)
        assert all(map(torch.equal, before.values(), model.state_dict().values())) == step.skipped
    assert skipped == [False, True, False]
    assert saved(tmp_path)[0]["progress"]["loss_scale"] == 65536 / 16 / 2


def test_clip_grad_norm_is_pytorchs():
    run, model, _ = start(steps=1)
    for step in run.steps(DATA):
        step.backward(lambda batch: zoo.loss(model, batch))
        expected = copy.deepcopy(model)
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
        torch.testing.assert_close(step.clip_grad_norm(0.1), norm)
        torch.testing.assert_close(model[0].weight.grad, expected[0].weight.grad)
        assert step.clip_grad_norm(1, model[0].parameters()) < 0.1


def test_predict_evaluates_every_sample_once_in_order_at_any_time():
    run, model, optimizer = start(zoo.make("batch_norm", "batch_norm_in_eval_mode"), steps=2)
    rows = zoo.rows(23, 1)

    def check():
        modes = [each.training for each in model.modules()]
        outputs = run.predict(rows, lambda batch: model(batch["x"]))
        assert modes == [each.training for each in model.modules()]
        expected = copy.deepcopy(model).eval()(whole(rows)["x"])
        torch.testing.assert_close(torch.cat(outputs), expected.detach())

    check()
    for step in run.steps(DATA):
        usual_body(step, model, optimizer)
        check()
    check()
    assert run.predict([], lambda batch: batch) == []


def test_steps_know_their_epoch():
    run, _, _ = start(steps=None, epochs=2, eval_every_steps=3)
    steps = run.steps(DATA)
    assert run.total_steps == len(steps) == 8
    seen = [(step.number, step.epoch, step.ends_epoch, step.should_evaluate) for step in steps]
    assert seen == [(i, i // 4, i % 4 == 3, i % 3 == 2) for i in range(8)]


def through(steps):
    yield from steps


@pytest.mark.parametrize(
    "wrap", [iter, tqdm.tqdm, through, lambda steps: (each for each in tqdm.tqdm(through(steps)))]
)
@pytest.mark.parametrize("ending", ["break", "return", "raise"])
def test_break_finishes_and_an_exception_does_not(tmp_path, wrap, ending):
    run, model, optimizer = start()

    def train():
        for step in wrap(run.steps(DATA)):
            usual_body(step, model, optimizer)
            with torch.no_grad():
                if step.number == 2 and ending == "return":
                    return
                if step.number == 2 and ending == "break":
                    break
                1 / (2 - step.number)

    if ending == "raise":
        with pytest.raises(ZeroDivisionError):
            train()
    else:
        train()
    assert [each["progress"]["step"] for each in saved(tmp_path)] == [3] * (ending != "raise")


def test_a_step_that_is_left_before_any_call_does_not_count(tmp_path):
    run, model, optimizer = start()
    for step in run.steps(DATA):
        if step.number == 2:
            break
        usual_body(step, model, optimizer)
    assert (run.total_steps, saved(tmp_path)[0]["progress"]["step"]) == (2, 2)


def test_islice_and_finish_end_the_job(tmp_path):
    run, model, optimizer = start()
    for step in itertools.islice(run.steps(DATA), 2):
        usual_body(step, model, optimizer)
    run, model, optimizer = start()
    held = iter(run.steps(DATA))
    usual_body(next(held), model, optimizer)
    run.finish()
    assert sorted(each["progress"]["step"] for each in saved(tmp_path)) == [1, 2]


def test_an_iterator_that_raises_beside_the_steps_finishes_nothing(tmp_path):
    run, model, optimizer = start()
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        for step, _ in zip(run.steps(DATA), map((1).__truediv__, [1, 0]), strict=False):
            usual_body(step, model, optimizer)
    assert saved(tmp_path) == []


def test_a_save_that_fails_after_break_fails_the_script(tmp_path):
    text = """
        run, state = ballast.init(global_batch=1, steps=2), {}
        run.track(model=nn.Linear(1, 1), state=state)
        for step in run.steps([1]):
            state["file"] = sys.stdout
            break
    """
    ended = subprocess.run(script(tmp_path, text)["command"], capture_output=True, text=True)
    assert (ended.returncode, "cannot be saved without pickle" in ended.stderr) == (1, True)


def test_a_change_to_the_dataset_that_its_loaders_miss_is_warned_of(capfd):
    class Rows(list):
        epoch = 0

    run, model, optimizer = start(loader_workers=1)
    for step in run.steps(rows := Rows(DATA)):
        rows.epoch = step.number
        usual_body(step, model, optimizer)
    assert capfd.readouterr().err.count("has changed the dataset's `epoch`") == 1


def test_predict_sees_the_average_that_the_step_saves(tmp_path):
    run, model, optimizer = start(ema_decay=0.5, steps=2)
    for step in run.steps(DATA):
        usual_body(step, model, optimizer)
        (seen,) = run.predict([0], lambda _: model[0].weight, ema=True)
    ballast.load(model, next(tmp_path.glob("checkpoints/*/step-*")), ema=True)
    assert torch.equal(seen, model[0].weight)


def test_predict_after_the_loop_may_use_any_kernel():
    run, _, _ = start(steps=1)
    list(run.steps(DATA))
    assert run.predict([0], lambda batch: torch.ones(1).long().put_(batch, batch)) == [0]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_tensors_that_are_mapped_read_only_are_not_written(tmp_path):
    np.save(tmp_path / "table.npy", np.ones(8, np.float32))
    model = zoo.make()
    model.table = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    model.register_buffer("held", torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
    run, model, optimizer = start(model, precision="float32")
    for step in run.steps(DATA):
        usual_body(step, model, optimizer)
    assert model.table.sum() == model.held.sum() == 8


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_data_loader_gives_its_dataset_collation_and_order(shuffle, capfd):
    run, model, _ = start(steps=1, replicas=1, shuffle=True)
    seen = []
    for step in run.steps(DataLoader(range(50), 3, shuffle, collate_fn=tuple)):
        step.backward(lambda batch: seen.append(batch) or model[0].weight.sum())
    assert (seen[0] == tuple(range(BATCH))) != shuffle
    assert "batch_size of 3 is not used" in capfd.readouterr().err


class Mistakes:
    """Each is given a run that tracks a model and its optimizer. Its docstring is in the error."""

    def an_untracked_layer(run, model, optimizer):
        """a parameter of shape .8, 8.*track it"""
        other = zoo.linear().double()
        for step in run.steps(DATA):
            step.backward(lambda batch: model(other(batch["x"])).mean())

    def an_untracked_layer_that_comes_later(run, model, optimizer):
        """a parameter of shape .8, 8.*track it"""
        layers = [nn.Identity()] * 2 + [zoo.linear().double()] * 3
        for step in run.steps(DATA):
            step.backward(lambda batch, step=step: model(layers[step.number](batch["x"])).mean())

    def a_graph_from_outside_the_function(run, model, optimizer):
        """gradient through .*, which ran outside this call"""
        for step in run.steps(DATA):
            made = model[0](torch.ones(8, dtype=torch.float64))
            step.backward(lambda batch, made=made: (made * batch["x"]).mean())

    def a_hook_that_fills_a_global(run, model, optimizer):
        """If a hook puts it in a global, put it on the module"""
        outputs = {}
        model[0].register_forward_hook(lambda _, __, output: outputs.update(first=output))
        for step in run.steps(DATA):
            step.backward(lambda batch: zoo.loss(model, batch) + outputs["first"].mean())

    def an_untracked_optimizer(run, model, optimizer):
        """the SGD that steps 0.weight is not tracked"""
        for step in run.steps(DATA):
            usual_body(step, model, torch.optim.SGD(model.parameters()))

    def an_untracked_scheduler(run, model, optimizer):
        """optimizer has a StepLR that is not tracked"""
        _scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        list(run.steps(DATA))

    def an_untracked_parameter_in_a_new_group(run, model, optimizer):
        """group 2 of optimizer has a parameter that is not"""
        for step in run.steps(DATA):
            optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})
            usual_body(step, model, optimizer)

    def a_new_layer(run, model, optimizer):
        """the parameter late.bias was added"""
        for step in run.steps(DATA):
            model.late = nn.Linear(1, 1)
            usual_body(step, model, optimizer)

    def tracking_in_the_loop(run, model, optimizer):
        """track everything before the loop"""
        for _ in run.steps(DATA):
            run.track(late={})

    def tracking_a_number(run, model, optimizer):
        """cannot track best, a float.*in a dict"""
        run.track(best=1.0)

    def a_loop_for_each_epoch(run, model, optimizer):
        """a job has one loop"""
        for _ in range(2):
            list(run.steps(DATA))

    def a_loss_for_its_function(run, model, optimizer):
        """takes a function from a batch to its loss, not Tensor"""
        for step in run.steps(DATA):
            step.backward(model[0].weight.sum())

    def a_step_that_is_over(run, model, optimizer):
        """step 0 is over"""
        usual_body(list(run.steps(DATA))[0], model, optimizer)  # noqa: RUF015

    def an_update_in_the_function(run, model, optimizer):
        """step optimizer after `step.backward`"""
        for step in run.steps(DATA):
            step.backward(lambda batch: optimizer.step())

    def a_call_in_a_call(run, model, optimizer):
        """cannot be called from the function"""
        for step in run.steps(DATA):
            step.backward(lambda batch, step=step: step.backward(lambda _: None))

    def a_gather_in_the_loop(run, model, optimizer):
        """gather is for the function"""
        for _ in run.steps(DATA):
            ballast.gather(torch.ones(1))

    def a_gather_of_other_shapes(run, model, optimizer):
        """Only the first axis may differ"""
        for step in run.steps(DATA):
            step.backward(lambda batch: ballast.gather(batch["x"].T).sum())

    def a_gather_by_some_replicas(run, model, optimizer):
        """forward pass of gather.*Every replica must make every gather"""
        for step in run.steps(DATA):
            step.backward(lambda b: (ballast.gather(b["x"]) if len(b["x"]) == 4 else b["x"]).sum())

    def a_weighted_sampler(run, model, optimizer):
        """DataLoader with a WeightedRandomSampler.*batches="""
        run.steps(DataLoader(DATA, 2, sampler=WeightedRandomSampler([1] * 50, 50)))

    def logging_the_loss_again(run, model, optimizer):
        """cannot be named "loss", because Ballast records that one itself"""
        for step in run.steps(DATA):
            step.log(loss=1)

    def logging_a_vector(run, model, optimizer):
        """the metric many must be one number"""
        for step in run.steps(DATA):
            step.log(many=torch.ones(2))


@pytest.mark.parametrize("name", [each for each in vars(Mistakes) if not each.startswith("_")])
def test_a_mistake_is_named(name):
    mistake = getattr(Mistakes, name)
    with pytest.raises(ballast.PermanentError, match=mistake.__doc__):
        mistake(*start())


def test_a_loop_cannot_go_on_after_its_function_has_raised():
    run, model, _ = start(Leaving())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ballast.Error, match="cannot go on after this error: ZeroDivisionError"):  # noqa: PT012
        for step in run.steps(DATA):
            with pytest.raises(ZeroDivisionError):
                step.backward(lambda batch: zoo.loss(model, batch) + 1 // 0)
    torch.testing.assert_close(model.state_dict(), before)
    assert (model.passes, model.count, model.first.training) == (0, 0, True)
