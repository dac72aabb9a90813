"""compile_probe.py FOLDER fit|loop|unwarmed BACKEND: a model with much that could follow a worker.

Each worker has a cache of its own in FOLDER, and notes in FOLDER/ID.compiles when it compiles.
While FOLDER/holdID exists, its compilation lasts.
"""

import os
import sys
import time
from pathlib import Path

folder, way, backend = Path(sys.argv[1]), *sys.argv[2:]
worker = os.environ["BALLAST_WORKER_ID"]
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"cache{worker}")

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
import zoo  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import ballast  # noqa: E402


@torch._dynamo.on_compile_start
def note(what):
    training = torch.is_grad_enabled() or what.callback_trigger.name == "LAZY_BACKWARD"
    with open(folder / f"{worker}.compiles", "a") as file:
        file.write(f"{ballast.context().step} {training}\n")


def delay(build):
    def held(*arguments):
        if (folder / f"hold{worker}").exists():
            (folder / "held").touch()
        while (folder / f"hold{worker}").exists():
            time.sleep(0.01)
        return build(*arguments)

    return held


graphs = torch._dynamo.output_graph.OutputGraph
graphs.call_user_compiler = delay(graphs.call_user_compiler)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = zoo.linear(), nn.BatchNorm1d(zoo.WIDTH), zoo.head()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = F.dropout(self.norm(self.first(x)), 0.2, self.training) / self.calls.sqrt()
        return checkpoint(self.last, x, use_reentrant=False)


@torch.compile(backend=backend)
def loss(model, batch):
    errors = model(batch["x"]).squeeze(1) - batch["target"][0]
    return errors.square().mean() + ballast.gather(errors).logsumexp(0)


data, held_out = zoo.rows(50), zoo.rows(7, seed=1)
if way == "fit":
    ballast.fit(
        model=Net, data=data, loss=loss, optimizer=zoo.adam, eval_data=held_out, loader_workers=0
    )
else:
    run = ballast.init(loader_workers=0)
    model = Net()
    optimizer = zoo.adam(model)
    run.track(model=model, optimizer=optimizer)
    if way != "unwarmed":
        run.warm_up(lambda batch: loss(model, batch))
    for step in run.steps(data):
        step.backward(lambda batch: loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        if step.should_evaluate:
            step.log(eval_loss=sum(run.predict(held_out, lambda batch: loss(model, batch))))
