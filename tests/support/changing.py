"""changing.py WAY CASE...: trains models that change as they train, by `fit` or an own `loop`.

Each case is a layer with an optional `before(step)`, which its loss calls, and `after(step,
optimizer)`, which follows the update. They train side by side, each on its own loss.
"""

import sys

import torch
from torch import nn

DATA = torch.linspace(0.5, 2, 24).view(12, 2)
BATCH = 4


class Case(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, -0.5]))

    def forward(self, x):
        return x * self.weight

    def first_parameters(self):
        return self.parameters()

    def before(self, step):
        pass

    def after(self, step, optimizer):
        pass


class UnfrozenByTheLoss(Case):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)

    def before(self, step):
        self.requires_grad_(step >= 1)


class UnfrozenAfterAStep(Case):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)

    def after(self, step, optimizer):
        if step in (0, 2):
            self.requires_grad_(step == 0)


class TrainableOnlyInThePass(Case):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def forward(self, x):
        self.weight.requires_grad_(False)
        frozen = self.norm(x * self.weight + x.square())
        self.weight.requires_grad_(True)
        return frozen * x * self.weight


class Merging(Case):
    def __init__(self):
        super().__init__()
        self.weight.requires_grad_(False)
        self.adapter = nn.Parameter(torch.tensor([0.1, 0.3]))
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x * (self.weight + self.adapter if self.training else self.weight)


class NewGroup(Case):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, x):
        return x * self.weight + self.bias

    def first_parameters(self):
        return [self.weight]

    def after(self, step, optimizer):
        if step == 1:
            optimizer.add_param_group({"params": [self.bias.requires_grad_()], "lr": 0.01})


class Observer(Case):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.empty(0))
        self.register_buffer("seen", torch.empty(0))

    def forward(self, x):
        if self.training:
            if self.peak.numel() == 0:
                self.peak.resize_(2).zero_()
            self.peak.copy_(self.peak.maximum(self.weight.detach().abs()))
            self.seen = torch.cat([self.seen, self.weight.detach()])
        return x * self.weight / self.peak.clone()


class Teacher(Case):
    """It is moved where the refusal of a change in the forward pass says to."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, x):
        return x * (self.weight - self.teacher)

    def after(self, step, optimizer):
        self.teacher.lerp_(self.weight.detach(), 0.5)


class WithExtraState(Case):
    def __init__(self):
        super().__init__()
        self.history = {"scales": [torch.ones((), dtype=torch.float64)]}

    def forward(self, x):
        return x * self.weight * self.history["scales"][-1]

    def after(self, step, optimizer):
        self.history["scales"].append(self.history["scales"][-1] / 2)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class Lazy(Case):
    def __init__(self):
        super().__init__()
        self.norm = nn.LazyBatchNorm1d()

    def forward(self, x):
        return self.norm(x * self.weight + x.square()) * x


class Sparse(Case):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.ones(9, 2), freeze=False, sparse=True)

    def forward(self, x):
        return x * self.weight * self.table((x[:, 0] * 4).long())


class Penalty(Case):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def forward(self, x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            scores = (self.norm((x * self.weight).sin()) * x).tanh()
            (slopes,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return scores + slopes


CASES = {each.__name__: each for each in Case.__subclasses__()}


def make(names):
    return nn.ModuleDict({name: CASES[name]() for name in names})


def make_optimizer(model):
    parameters = [each for case in model.values() for each in case.first_parameters()]
    return torch.optim.SGD(parameters, 0.05, momentum=0.5)


def loss(model, batch, step):
    if model.training:
        for case in model.values():
            case.before(step)
    return sum(case(batch).square().mean() for case in model.values())


def after(model, step, optimizer):
    for case in model.values():
        case.after(step, optimizer)


def train_plainly(names, steps):
    """Returns the model, and its loss in evaluation after each step."""
    model, data, scores = make(names).double(), DATA.double(), []
    optimizer = make_optimizer(model)
    for step in range(steps):
        total = loss(model, data.roll(-step * BATCH, 0)[:BATCH], step)
        if total.requires_grad:
            total.backward()
        optimizer.step()
        optimizer.zero_grad()
        after(model, step, optimizer)
        scores.append(loss(model.eval(), data, step).item())
        model.train()
    return model, scores


def by_fit(names, **training):
    import ballast

    made = []
    context = ballast.context
    return ballast.fit(
        model=lambda: make(names),
        data=DATA,
        eval_data=DATA,
        loss=lambda model, batch: loss(model, batch, context().step),
        optimizer=lambda model: made.append(make_optimizer(model)) or made[0],
        on_step=lambda: after(context().model, context().step - 1, made[0]),
        **training,
    ).model


def by_loop(names, **training):
    import ballast

    run = ballast.init(**training)
    model = make(names)
    optimizer = make_optimizer(model)
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(DATA):
        step.backward(lambda batch, step=step: loss(model, batch, step.number))
        optimizer.step()
        optimizer.zero_grad()
        after(model, step.number, optimizer)
        totals = run.predict(DATA, lambda batch: loss(model, batch, 0) * len(batch))
        step.log(eval_loss=sum(totals) / len(DATA))
    return model.eval()


WAYS = {"fit": by_fit, "loop": by_loop}
TRAINING = {
    "global_batch": BATCH,
    "replicas": 3,
    "shuffle": False,
    "precision": "float64",
    "eval_every_steps": 1,
    "loader_workers": 0,
}

if __name__ == "__main__":
    WAYS[sys.argv[1]](sys.argv[2:], **TRAINING)
