"""ballast.fit with no cluster, in this process, against plain PyTorch."""

import json
import os
import signal
import subprocess

import pytest
import torch
import torch.distributed as dist
from support import zoo
from support.scripts import tiny_script
from torch import nn

import ballast

DATA = zoo.rows(50)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("BALLAST_HOME", str(tmp_path))


def fit(**arguments):
    usual = {
        "model": lambda: zoo.make("batch_norm"),
        "data": DATA,
        "loss": zoo.loss,
        "optimizer": zoo.adam,
        "global_batch": 14,
        "replicas": 4,
        "steps": 6,
        "precision": torch.float64,
        "shuffle": False,
    }
    return ballast.fit(**usual | arguments)


def plainly(*features, batch=14, steps=6):
    model = zoo.make(*features).double()
    return zoo.train_plainly(model, DATA, batch, steps, zoo.adam(model))


@pytest.mark.parametrize("feature", zoo.FEATURES)
def test_equals_plain_pytorch_on_the_whole_batch(feature):
    result = fit(model=lambda: zoo.make(feature))
    expected = plainly(feature)
    zoo.assert_close(result.model, expected)
    loaded = zoo.make(feature).double()
    ballast.load(loaded, result.checkpoint)
    zoo.assert_close(loaded, expected)


@pytest.mark.parametrize("form", ["one function", "a function each"])
def test_a_list_of_optimizers_with_a_scheduler_each(form):
    makers = [
        lambda model: torch.optim.Adam(model[0].parameters(), 0.01, eps=1e-3),
        lambda model: torch.optim.SGD(model[1:].parameters(), 0.1, 0.9),
    ]
    result = fit(
        optimizer=makers if form == "a function each" else lambda m: [make(m) for make in makers],
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        scheduler_interval="step",
    )
    expected = zoo.make("batch_norm").double()
    optimizers = [make(expected) for make in makers]
    for step in range(6):
        expected.zero_grad()
        zoo.train_plainly(expected, DATA, 14, step + 1, optimizers[0], first=step)
        optimizers[1].step()
        for each in optimizers:
            each.param_groups[0]["lr"] /= 2
    zoo.assert_close(result.model, expected)


def test_batch_norm_with_one_row_for_each_replica():
    zoo.assert_close(fit(global_batch=4).model, plainly("batch_norm", batch=4))


def test_wrappers_are_taken_off_whole_or_in_parts(tmp_path):
    def wrapped():
        model = zoo.make("batch_norm", "converted_batch_norm")
        model[0] = nn.DataParallel(model[0])
        model[4] = nn.parallel.DistributedDataParallel(model[4])
        return nn.DataParallel(model)

    result = fit(model=wrapped)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        filled = wrapped().double()
    finally:
        dist.destroy_process_group()
    expected = plainly("batch_norm", "converted_batch_norm")
    zoo.assert_close(result.model, expected)
    ballast.load(filled, result.checkpoint)
    torch.testing.assert_close(filled.module[0].module.weight, expected[0].weight)


def test_an_optimizer_that_assigns_to_data_still_trains():
    class Rebinding(torch.optim.SGD):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data = each.data - 0.1 * each.grad

    model = zoo.make("batch_norm").double()
    expected = zoo.train_plainly(model, DATA, 14, 6, torch.optim.SGD(model.parameters(), 0.1))
    zoo.assert_close(fit(optimizer=lambda model: Rebinding(model.parameters())).model, expected)


def test_tokens_weigh_the_mean_wherever_they_fall():
    def by_token(model, batch):
        errors = (model(batch["x"]).squeeze(1) - batch["target"][0]).square()
        real = batch["x"][:, 1] > 0
        return ballast.Loss((errors * real).sum(), real.sum(), {"ones": real.sum()})

    seen = []
    fit(loss=by_token, steps=1, on_step=seen.append)
    batch = torch.utils.data.default_collate(DATA[:14])
    whole = by_token(
        zoo.make("batch_norm").double(), {"x": batch["x"].double(), "target": batch["target"]}
    )
    assert seen[0]["loss"] == pytest.approx((whole.total / whole.weight).item(), abs=1e-9)
    assert seen[0]["ones"] == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"scheduler_interval": "step"}, [1, 0.5, 0.25, 0.125, 0.0625, 0.03125]),
        ({"scheduler_interval": "epoch"}, [1, 1, 1, 1, 0.5, 0.5]),
        (
            {
                "scheduler": lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(
                    o, factor=0.5, patience=0
                ),
                "scheduler_interval": "eval",
                "scheduler_metric": "eval_count",
                "eval_data": DATA[:3],
                "eval_every_steps": 2,
            },
            [1, 1, 1, 1, 0.5, 0.5],
        ),
        (
            {"scheduler_interval": "epoch", "schedule": {"warmup_steps": 2}},
            [0.5, 1, 1, 1, 0.5, 0.5],
        ),
    ],
)
def test_schedulers_step_when_they_are_told_to(arguments, expected):
    seen = []
    halving = {"scheduler": lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5)}
    fit(on_step=seen.append, **halving | arguments)
    assert [each["lr"] / 0.01 for each in seen] == pytest.approx(expected)


def test_score_gets_each_whole_set_in_order_for_the_model_and_its_average():
    sets = []

    def score(outputs):
        sets.append(torch.cat([each["target"] for each in outputs]))
        return {"mean": torch.cat([each["guess"] for each in outputs]).mean()}

    many = zoo.rows(101, seed=3)
    result = fit(
        eval_data={"many": many},
        predict=lambda model, batch: {"guess": model(batch["x"]), "target": batch["target"][0]},
        score=score,
        ema_decay=0.5,
    )
    batch = torch.utils.data.default_collate(many)
    assert [each.tolist() for each in sets] == [batch["target"][0].tolist()] * 2
    for ema, name in [(False, "eval_many_mean"), (True, "eval_ema_many_mean")]:
        model = zoo.make("batch_norm").double().eval()
        ballast.load(model, result.checkpoint, ema=ema)
        assert result.metrics[name] == pytest.approx(
            model(batch["x"].double()).mean().item(), abs=1e-9
        )
    assert result.metrics["eval_many_count"] == 101


def test_batches_chooses_the_samples_of_each_step():
    seen = {}

    def loss(model, batch):
        seen.setdefault(ballast.context().step, []).extend(batch.tolist())
        return model(torch.ones(1, 8, dtype=torch.float64)).sum()

    def batches(step, seed):
        return range(seed + step, seed + 2 * step + 8)

    fit(
        model=zoo.make,
        data=range(50),
        loss=loss,
        batches=batches,
        steps=3,
        seed=5,
        accumulation=2,
        audit_every_steps=0,
    )
    assert seen == {step: list(batches(step, 5)) for step in range(3)}


def test_data_loads_in_other_processes_with_the_same_draws():
    class Drawing:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"draw": torch.rand(2, 3).t(), "pid": os.getpid(), "name": f"n{index}"}

    def run(loader_workers):
        seen = []

        def loss(model, batch):
            seen.append(batch)
            return model(torch.ones(1, 8, dtype=torch.float64)).sum()

        fit(model=zoo.make, data=Drawing(), loss=loss, loader_workers=loader_workers, steps=3)
        return [(b["name"], b["draw"].tolist()) for b in seen], {
            p for b in seen for p in b["pid"].tolist()
        }

    here, there = run(0), run(2)
    assert here[0] == there[0]
    assert here[1] == {os.getpid()}
    assert os.getpid() not in there[1]
    assert len({str(draw) for _, draws in here[0] for draw in draws}) == 3 * 14


def test_a_backward_pass_in_the_factory_or_a_callback_is_not_trained_on():
    def probed(model):
        model[0].weight.sum().backward()
        return model

    result = fit(
        model=lambda: probed(zoo.make("batch_norm").double()),
        on_step=lambda: probed(ballast.context().model),
    )
    zoo.assert_close(result.model, plainly("batch_norm"))


def test_a_callback_can_change_a_buffer():
    result = fit(
        model=lambda: zoo.make("assigned_buffer"),
        on_step=lambda: ballast.context().model[1].calls.add_(10),
    )
    assert result.model[1].calls == 6 * 11


@pytest.mark.parametrize("loader_workers", [0, 1])
def test_collate_knows_where_its_batch_belongs(loader_workers):
    seen = set()

    def collate(samples):
        context = ballast.context()
        return torch.utils.data.default_collate(samples) | {
            "for": (context.step, context.total_steps, context.evaluating)
        }

    def loss(model, batch):
        seen.add((*batch["for"], model.training))
        return zoo.loss(model.train(), batch)

    fit(collate=collate, loss=loss, eval_data=DATA, steps=2, loader_workers=loader_workers)
    assert seen == {(0, 2, False, True), (1, 2, False, True), (2, 2, True, False)}


def test_a_replicas_choice_of_kernels_is_its_own():
    seen = set()

    def loss(model, batch):
        before = torch.backends.cuda.flash_sdp_enabled()
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            output = zoo.loss(model, batch)
            seen.add((before, torch.backends.cuda.flash_sdp_enabled()))
        return output

    fit(loss=loss)
    assert seen == {(True, False)}


def test_on_eval_can_stop_the_run():
    result = fit(eval_data=DATA[:3], eval_every_steps=2, on_eval=lambda: ballast.context().stop())
    assert result.step == 2
    zoo.assert_close(result.model, plainly("batch_norm", steps=2))


def test_an_exception_reaches_the_caller_as_it_was():
    class Mine(Exception):
        pass

    def loss(model, batch):
        output = zoo.loss(model, batch)
        output.register_hook(lambda _: throw())
        return output

    def throw():
        raise Mine

    with pytest.raises(Mine) as caught:
        fit(loss=loss)
    assert caught.traceback[-1].name == "throw"


class Opaque:
    def state_dict(self):
        return {"file": object()}

    def load_state_dict(self, state):
        pass


def skipping_a_batch_norm(model, batch):
    return zoo.loss(model, batch) if len(batch["x"]) == 4 else model[0](batch["x"]).sum()


SHARED = zoo.make()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": 3}, "needs __len__ and __getitem__, or must be a stream"),
        ({"data": torch.utils.data.DataLoader(DATA)}, "Give its dataset"),
        ({"data": []}, "training data is empty"),
        ({"model": SHARED}, "must be a function"),
        ({"optimizer": lambda m: zoo.adam(SHARED)}, "not of the model"),
        ({"scheduler": lambda o: None}, "needs `scheduler_interval`"),
        ({"loss": lambda model, batch: model(batch["x"])}, r"not shape \(4, 1\)"),
        ({"loss": skipping_a_batch_norm}, "forward pass of BatchNorm layer 1"),
        ({"state": {"log": Opaque()}}, "state/log/file is a object.*without pickle"),
        ({"globalbatch": 3}, "Did you mean global_batch"),
        ({"global_batch": None}, "global_batch: is required"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_round(arguments, message):
    with pytest.raises(ballast.Error, match=message):
        fit(**arguments)


@pytest.mark.parametrize("evaluating", [False, True])
@pytest.mark.parametrize("change", ["add_", "neg_"])
def test_a_later_write_through_data_is_refused(evaluating, change):
    def loss(model, batch):
        if ballast.context().step >= 1 and model.training != evaluating:
            getattr(model[0].weight.data, change)(*[1] * (change == "add_"))
        return zoo.loss(model, batch)

    with pytest.raises(ballast.PermanentError, match=r"changes the parameter 0\.weight"):
        fit(loss=loss, replicas=1, steps=2, eval_data=DATA[:1])


def test_lr_is_the_rate_that_was_used():
    def hooked(model):
        optimizer = zoo.adam(model)
        optimizer.register_step_pre_hook(
            lambda each, *_: each.param_groups[0].update(lr=0.5 ** ballast.context().step)
        )
        return optimizer

    seen = []
    fit(optimizer=hooked, steps=3, on_step=seen.append)
    assert [each["lr"] for each in seen] == [1, 0.5, 0.25]


def test_a_rate_of_zero_is_warned_of(capfd):
    fit(
        scheduler=lambda optimizer: torch.optim.lr_scheduler.PolynomialLR(optimizer, 4),
        scheduler_interval="step",
    )
    assert capfd.readouterr().err.count("at step 5 of 6, the scheduler has brought") == 1


def reporting(name):
    return lambda model, batch: ballast.Loss(zoo.loss(model, batch), metrics={name: 1})


@pytest.mark.parametrize("name", ["lr", "grad_norm", "loss_scale", "step", "time", "workers"])
def test_a_metric_cannot_take_one_of_ballasts_names(name):
    with pytest.raises(ballast.PermanentError, match=f'cannot be named "{name}"'):
        fit(loss=reporting(name))


@pytest.mark.parametrize(("name", "clash"), [("count", "eval_count"), ("eval_loss", "eval_loss")])
def test_a_clash_with_an_evaluations_metric_is_named_and_loses_no_run(name, clash, capfd):
    assert fit(loss=reporting(name), steps=1, eval_data=DATA[:3]).metrics["eval_count"] > 0
    assert f"two metrics are named {clash}," in capfd.readouterr().err


def test_an_optimizer_that_only_wraps_another_trains():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.state, self.param_groups = inner.state, inner.param_groups
            self.step, self.state_dict = inner.step, inner.state_dict

    result = fit(optimizer=lambda model: Wrapper(zoo.adam(model)))
    zoo.assert_close(result.model, plainly("batch_norm"))
    assert result.metrics["lr"] == 0.01


def test_passes_are_strictly_deterministic_until_an_operator_cannot_be(capfd):
    strict = {}

    def loss(model, batch):
        step = ballast.context().step
        strict[step] = not torch.is_deterministic_algorithms_warn_only_enabled()
        assert not torch.backends.cudnn.benchmark
        if step == 2:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return zoo.loss(model, batch)

    def meddle():
        torch.backends.cudnn.benchmark = True

    zoo.assert_close(fit(loss=loss, steps=4, on_step=meddle).model, plainly("batch_norm", steps=4))
    assert strict == {0: True, 1: True, 2: False, 3: False}
    assert capfd.readouterr().err.count("the operator put_ has no deterministic kernel") == 1


def test_a_callback_with_no_deterministic_kernel_is_named(capfd):
    fit(steps=1, on_step=lambda: torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)))
    assert "the operator put_ has no deterministic kernel" in capfd.readouterr().err


@pytest.mark.parametrize(
    "message", ["CUDA error: out of memory", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_running_out_of_memory_is_known_whatever_its_type(message, capfd):
    errors = [RuntimeError(message)]

    def loss(model, batch):
        if errors and ballast.context().step == 2:
            raise errors.pop()
        return zoo.loss(model, batch)

    zoo.assert_close(fit(loss=loss).model, plainly("batch_norm"))
    assert "ran out of memory in step 3" in capfd.readouterr().err


@pytest.mark.parametrize("ending", ["exception", "interrupt"])
def test_a_run_with_an_open_progress_bar_ends_cleanly(tmp_path, ending):
    before = f"""
        import signal, tqdm
        bar = tqdm.tqdm(total=9)
        def on_step():
            bar.update()
            if context().step == 3:
                signal.raise_signal(signal.SIGINT) if {ending == "interrupt"} else 1 / 0
    """
    command = tiny_script(tmp_path, before, on_step="on_step", steps=10**6)["command"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if ending == "exception":
        assert (ended.returncode, "ZeroDivisionError" in ended.stderr) == (1, True)
        return
    assert (ended.returncode, "KeyboardInterrupt" in ended.stderr) == (-signal.SIGINT, True)
    (saved,) = tmp_path.glob("checkpoints/*/step-*/manifest.json")
    assert json.loads(saved.read_text())["progress"]["step"] >= 3
    assert f"ballast resume --from {saved.parent}" in ended.stderr


def test_the_environment_is_not_rebuilt_after_the_run(monkeypatch):
    fit(steps=1, numerics=1, on_step=lambda: monkeypatch.setenv("SET_IN_A_CALLBACK", "1"))
    assert "SET_IN_A_CALLBACK" in os.environ
    assert "TORCHDYNAMO_DISABLE" not in os.environ
