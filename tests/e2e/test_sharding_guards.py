"""What a script may do with gradients and optimizers when each worker holds only some of them."""

import copy
import io
import json
import random
import types

import pytest
import torch
import transformers
from support.cluster import digest
from support.scripts import SUPPORT, tiny_script
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ballast
from ballast._optimization import Optimization
from ballast._sharding import placeholder, support, trial
from ballast._tracked import Tracked


@pytest.fixture
def pair():
    """Two parameters. The first one's gradient is here, and the second one's elsewhere."""
    here, elsewhere = nn.Parameter(torch.ones(3, 2)), nn.Parameter(torch.ones(2, 3).t())
    here.grad = torch.full((3, 2), 4.0)
    elsewhere.grad = placeholder.make(elsewhere, "head.weight")
    return here, elsewhere


def test_a_placeholder_is_laid_out_as_its_parameter(pair):
    _, parameter = pair
    made = parameter.grad
    assert (made.shape, made.stride(), made.dtype) == ((3, 2), (1, 3), torch.float32)
    assert placeholder.make(parameter, "head.weight") is made
    assert torch.equal(torch.ones_like(made), parameter)
    assert "head.weight" in f"{made}"
    parameter.grad = None
    parameter.data = torch.ones(5, dtype=torch.float64)
    parameter.grad = placeholder.make(parameter, "head.weight")
    assert (parameter.grad.shape, parameter.grad.dtype) == ((5,), torch.float64)


CHANGES = """
    for p in both: p.grad.mul_(0.5).add_(p.detach(), alpha=2)
    for p in both: p.grad.data.clamp_(-1, 1)
    for p in both: p.grad.detach().nan_to_num_().masked_fill_(torch.ones(3, 2) > 0, 7)
    for p in both: p.grad /= 2
    for p in both: p.grad.data /= 2
    for p in both: p.grad[1:] = 0
    for p in both: p.grad[torch.tensor([0, 2])] = 0
    for p in both: p.grad.unbind()[0].zero_()
    for p in both: torch.mul(p.grad, 3, out=p.grad)
    for p in both: p.grad.add_(torch.randn_like(p.grad))
    torch._foreach_mul_(grads, torch.tensor(0.5))
    torch._foreach_mul_(grads, [2.0, 3.0])
    torch._foreach_add_(grads, grads, alpha=2)
    torch._foreach_addcmul_(grads, grads, grads, torch.tensor([2.0, 3.0]))
    optim.SGD(both, foreach=True).zero_grad(set_to_none=False)
    nn.ParameterList(both).zero_grad(set_to_none=False)
    nn.utils.clip_grad_value_(both, 1)
    nn.utils.clip_grad_value_(both, 1, foreach=True)
    nn.utils.clip_grads_with_norm_(both, 1, torch.tensor(8.0))
"""


@pytest.mark.parametrize("line", CHANGES.strip().split("\n    "))
def test_a_change_in_place_reaches_only_the_gradients_that_are_here(pair, line):
    plain = [nn.Parameter(each.detach().clone()) for each in pair]
    for each in plain:
        each.grad = torch.full_like(each, 4.0)
    draws = []
    for both in (pair[::-1], plain[::-1]):
        torch.manual_seed(0)
        exec(line, globals() | {"both": both, "grads": [each.grad for each in both]})
        draws.append(torch.rand(()))
    assert torch.equal(pair[0].grad, plain[0].grad)
    assert isinstance(pair[1].grad, placeholder.Placeholder)
    assert draws[0] == draws[1]


READS = """
    grad.norm()
    grad.data.clone()
    grad * 2
    grad[0, 0].item()
    grad.tolist()
    grad.cpu().numpy()
    grad.double()
    grad.untyped_storage()
    copy.deepcopy(grad)
    torch.save(grad, io.BytesIO())
    real.add_(grad)
    real.copy_(grad)
    torch.mul(grad, 2, out=real)
    torch._foreach_add_([real, grad], [grad, real])
    torch._foreach_norm([real, grad])
    grad.normal_()
    grad.t_()
    grad.resize_(1)
    nn.utils.clip_grad_norm_(pair, 1)
    optim.AdamW(pair[1:]).step()
    optim.AdamW(pair[1:], fused=True).step()
"""


@pytest.mark.parametrize("line", READS.strip().split("\n    "))
def test_what_needs_a_placeholders_values_is_refused(pair, line):
    advice = r"head\.weight.*step\.clip_grad_norm.*grad_norm metric.*training\.sharding: none"
    names = {"pair": pair, "real": pair[0].grad, "grad": pair[1].grad}
    with pytest.raises(ballast.PermanentError, match=advice):
        exec(line, {"copy": copy, "io": io} | globals() | names)
    assert (pair[0].grad == 4).all()


class Custom(optim.Optimizer):
    """Lion, with the update of one parameter left open to a subclass."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for each in group["params"]:
                if each.grad is not None:
                    self.update(each, group)

    def update(self, parameter, group):
        mean = self.state[parameter].setdefault("mean", torch.zeros_like(parameter))
        parameter.sub_(mean.lerp_(parameter.grad, 0.1).sign(), alpha=group["lr"])


class Estimating(Custom):
    """As Prodigy, whose estimate moves the parameters only much later."""

    def update(self, parameter, group):
        group["distance"] = group.get("distance", 0) + float(parameter.grad.abs().sum())
        super().update(parameter, group)


class Counting(Custom):
    def update(self, parameter, group):
        self.updates = getattr(self, "updates", 0) + 1


class Noisy(Custom):
    def update(self, parameter, group):
        parameter.add_(torch.randn_like(parameter), alpha=random.random())


class Clipping(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 100)
        super().step(closure)


class Decaying(optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        for each in self.param_groups[0]["params"]:
            each.data.mul_(0.99)


class Twice(optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        super().step(closure)


class ScheduleFree(Custom):
    def eval(self):
        """It would move the parameters by the state."""


class Wrapper(Custom):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.inner = optim.SGD(self.param_groups)


class Broken(Custom):
    def update(self, parameter, group):
        raise ValueError("too small")


def tracking(make):
    tracked = Tracked()
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 5, bias=False), nn.Linear(5, 1))
    tracked.modules.add("model", model)
    optimizer = make(list(model.parameters()))
    tracked.optimizations["optimizer"] = Optimization("optimizer", tracked.modules, optimizer, None)
    return tracked, optimizer


def test_all_of_pytorchs_optimizers_but_one_treat_each_parameter_by_itself():
    """`problem` takes that for granted."""
    kinds = [each for each in vars(optim).values() if each in optim.Optimizer.__subclasses__()]
    kinds = {*kinds, optim.AdamW} - {optim.LBFGS}
    assert {optim.Muon, optim.Adafactor, optim.SparseAdam, optim.Adagrad} <= kinds
    for kind in kinds:
        matrices = [nn.Parameter(torch.ones(5, 3)) for _ in range(3)]
        defaults = kind(matrices).defaults
        usual = {"momentum": 0.9} if "momentum" in defaults else {}
        for option in [{}, *({key: True} for key in ("foreach", "fused") if key in defaults)]:
            assert trial.reason_against(kind(matrices, **usual, **option)) == "", (kind, option)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (optim.AdamW, ""),
        (Custom, ""),
        (transformers.Adafactor, ""),
        (type("Own", (optim.Adagrad,), {}), ""),
        (optim.LBFGS, "optimizer (LBFGS) updates each parameter from the gradients of all"),
        (Estimating, "(Estimating) keeps a value that depends on the gradients of several"),
        (Counting, "(Counting) keeps a value that depends on the gradients of several"),
        (Noisy, "(Noisy) draws random numbers"),
        (lambda each: Clipping(each, lr=0), "(Clipping) updates a parameter differently"),
        (Decaying, "(Decaying) changes parameters that have no gradient"),
        (Twice, "(Twice) calls its closure after it has changed the parameters"),
        (ScheduleFree, "(ScheduleFree) changes the parameters outside its step"),
        (Wrapper, "(Wrapper) is a wrapper around another optimizer (SGD)"),
        (Broken, "(Broken) failed in a trial on tiny parameters, with ValueError: too small"),
    ],
)
def test_an_optimizer_is_judged_without_a_trace(make, reason):
    tracked, optimizer = tracking(make)
    calls = []
    if optimizer.defaults["lr"] is not None:
        optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))

    def everything():
        parameters = optimizer.param_groups[0]["params"]
        return repr([optimizer.state_dict(), parameters, random.getstate()]), torch.get_rng_state()

    before = everything()
    with register_optimizer_step_pre_hook(lambda each, *_: calls.append(each)):
        found = support.problem(tracked)
        assert not calls
        optim.SGD([nn.Parameter(torch.ones(1))]).step()
        assert calls
    assert reason in found if reason else not found
    assert everything()[0] == before[0]
    assert torch.equal(everything()[1], before[1])


def test_an_optimizer_inside_a_tracked_object_is_refused_if_it_steps_the_model():
    tracked, optimizer = tracking(optim.SGD)
    tracked.objects["probe"] = optim.SGD([nn.Parameter(torch.ones(1))])
    tracked.objects["lookahead"] = types.SimpleNamespace(inner=optimizer)
    assert support.problem(tracked) == ""
    tracked.objects["both"] = types.SimpleNamespace(parts=[optim.Adam(optimizer.param_groups)])
    assert "both (SimpleNamespace) saves an optimizer by a state dict" in support.problem(tracked)


SHARDED = {"sharding": "optimizer", "state_copies": 1}


def probe(folder, *options, workers=2, **training):
    command = ["python", str(SUPPORT / "sharding_guards_probe.py"), str(folder), *options]
    return {"command": command, "device": "cpu", "workers": workers, "training": training}


def reports(folder):
    return [json.loads(file.read_text()) for file in folder.glob("*.json")]


def train_unsharded(cluster, folder, *options):
    job = cluster.train(probe(folder, *options, workers=1))
    (report,) = reports(folder)
    assert not report["refusals"]
    return digest(job), report["seen"]


@pytest.fixture(scope="module")
def unsharded(cluster, tmp_path_factory):
    return train_unsharded(cluster, tmp_path_factory.mktemp("unsharded"))


def assert_same(job, folder, unsharded):
    assert job["same_bits"]
    assert [(digest(job), each["seen"]) for each in reports(folder)] == [unsharded] * 2
    advice = {
        "read": "step.clip_grad_norm",
        "state_dict": "ballast checkpoint export",
        "state_dict afterwards": "ballast checkpoint export",
        "clip afterwards": "step.clip_grad_norm",
        "step afterwards": "second cannot step after the loop",
    }
    for report in reports(folder):
        assert report["refusals"].keys() == advice.keys()
        assert all(advice[name] in text for name, text in report["refusals"].items())


def test_a_sharded_loop_sees_what_an_unsharded_one_does_or_is_refused(cluster, unsharded, tmp_path):
    assert_same(cluster.train(probe(tmp_path, **SHARDED)), tmp_path, unsharded)


@pytest.mark.long
def test_sharding_may_be_turned_on_inside_a_closure(cluster, unsharded, tmp_path):
    job = cluster.train(probe(tmp_path, "out-of-memory", state_copies=1))
    assert any("out of memory" in each for each in cluster.events(job["id"]))
    assert_same(job, tmp_path, unsharded)


@pytest.mark.long
def test_a_compiled_step_is_sharded_to_the_same_bits(cluster, tmp_path, tmp_path_factory):
    compiled = train_unsharded(cluster, tmp_path_factory.mktemp("compiled"), "compile")
    assert_same(cluster.train(probe(tmp_path, "compile", **SHARDED)), tmp_path, compiled)


@pytest.mark.long
def test_compiled_clipping_ends_the_promise_or_is_refused(cluster, tmp_path):
    job = cluster.train(probe(tmp_path, "compile-clip", workers=1, **SHARDED))
    assert not job["same_bits"]
    assert any("traces clip_grad_norm_" in each for each in cluster.events(job["id"]))
    job = cluster.fail(probe(tmp_path, "compile-clip", **SHARDED))
    assert "is on other workers" in job["message"]


@pytest.mark.long
def test_a_loop_that_goes_on_after_half_an_update_is_refused(cluster, tmp_path):
    job = cluster.fail(probe(tmp_path, "raise", **SHARDED))
    assert (tmp_path / "raised").exists()
    assert "second.step raised an exception and the loop went on" in job["message"]


@pytest.mark.long
def test_fit_clips_in_a_hook_to_the_same_bits(cluster, tmp_path):
    before = """
        def optimizer(model):
            made = torch.optim.Adam(model.parameters(), 0.1)

            def clip(*_):
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)

            made.register_step_pre_hook(clip)
            return made
    """
    model = "lambda: nn.Sequential(nn.Linear(1, 5), nn.Linear(5, 5))"
    spec = tiny_script(tmp_path, before, model=model, optimizer="optimizer", steps=3)
    sharded = cluster.train(spec | {"workers": 2, "training": SHARDED})
    assert digest(sharded) == digest(cluster.train(spec))


@pytest.mark.long
def test_a_job_that_cannot_be_sharded_fails_with_the_reason(cluster, tmp_path):
    optimizer = "lambda model: torch.optim.LBFGS(model.parameters())"
    job = cluster.fail(tiny_script(tmp_path, optimizer=optimizer, steps=1) | {"training": SHARDED})
    assert "optimizer (LBFGS) updates each parameter" in job["message"]
