"""state.py SIDE LOG BYTES TENSORS [FOLDER]: saves and restores a large state between fixed steps.

SIDE is ballast, frozen for a state that stays the same, or peer under torchrun. The first worker
appends what it sees to LOG as JSON lines.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

side, log, size, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
WORK = torch.randn(1024, 1024)


def note(**fields):
    if os.environ.get("RANK", "0") == "0" and int(os.environ.get("BALLAST_WORKER_ID", 0)) % 2 == 0:
        with log.open("a") as file:
            print(json.dumps(fields), file=file)


def compute():
    """A forward and backward pass that outlasts a copy of the state."""
    start = time.time()
    for _ in range(20):
        WORK @ WORK
    return time.time() - start


def make_model():
    model = nn.Linear(1, 1)
    # Frozen, so that a step's time is not the optimizer's.
    bulk = (torch.full([size // count // 4], float(i)) for i in range(count))
    model.bulk = nn.ParameterList(bulk).requires_grad_(False)
    return model


def memory(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


class RestoreWatch:
    def begin(self):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self.before = memory("VmRSS")

    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        note(restored=time.time(), extra_memory=memory("VmHWM") - self.before)


def run_ballast():
    import ballast

    watch, computed, firsts = RestoreWatch(), [], []

    def loss(model, batch):
        computed.append(compute())
        return model(batch).mean()

    def on_step():
        note(step=ballast.context().step, end=time.time(), compute=computed[-1])
        if side == "ballast":
            torch._foreach_add_(firsts, 1)

    def optimizer(model):
        # A change to one value of each tensor makes a save write them all.
        firsts.extend(each.detach()[:1] for each in model.bulk)
        made = torch.optim.SGD([model.weight, model.bias], 0.1)
        watch.begin()
        return made

    ballast.fit(
        model=make_model,
        data=torch.ones(8, 1),
        loss=loss,
        optimizer=optimizer,
        on_step=on_step,
        state={"watch": watch},
    )


def run_peer():
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    dist.init_process_group("gloo")
    saving = dist.new_group()
    folder, state = Path(sys.argv[5]), make_model().state_dict()
    # It reuses one copy of the state, which the first save makes, and copies beside the next step.
    stager = DefaultStager(StagingOptions(False, False, True, False))

    def timed(action):
        dist.barrier()
        start = time.time()
        result = action()
        return time.time() - start, result

    for i in range(3):
        options = {
            "checkpoint_id": folder / f"a{i}",
            "async_stager": stager,
            "process_group": saving,
        }
        call, saved = timed(lambda options=options: dcp.async_save(state, **options))
        compute()
        # The update must wait for the copy.
        start = time.time()
        saved.staging_completion.result()
        if i > 0:
            note(stall=call + time.time() - start)
        saved.upload_completion.result()
    note(durable=timed(lambda: dcp.save(state, checkpoint_id=folder / "s"))[0])
    note(restore=timed(lambda: dcp.load(state, checkpoint_id=folder / "s"))[0])
    dist.destroy_process_group()


run_peer() if side == "peer" else run_ballast()
