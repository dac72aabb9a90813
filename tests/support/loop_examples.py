"""The examples that own their loop, at a small size."""

import runpy
import sys

import pytest
import torch

from support.scripts import EXAMPLES, python_job

# kill_and_resize kills after step 2 and resizes after step 4.
UNFREEZE_AT = 3
WORDS = {
    "dcgan": [],
    "simclr": [],
    "finetune": [f"--unfreeze-at={UNFREEZE_AT}"],
    "nanogpt": ["--layers=2", "--width=16", "--heads=2", "--context=8"],
}
# Three replicas get unequal shares of this batch.
SIZE = {"global_batch": 8, "steps": 8, "eval_every_steps": 4}


def job(name, **fields):
    return python_job(EXAMPLES / f"{name}.py", *WORDS[name], replicas=3, **SIZE, **fields)


class FixedDraws:
    """A dataset whose noise and augmentation follow from the index alone."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        torch.default_generator.manual_seed(index)
        return self.data[index]


def run_here(name, library, **training):
    """Runs an example with `library` as its `ballast`, and with no randomness.

    Returns the state of all that it tracked, its losses, and what it predicted and logged.
    """
    tracked, seen = {}, {"losses": [], "predictions": [], "logged": []}

    def watched(step):
        def backward(fn, **options):
            seen["losses"].append(step.backward(fn, **options))
            return seen["losses"][-1]

        def log(**metrics):
            step.log(**metrics)
            seen["logged"].append(metrics)

        return _Overlay(step, backward=backward, log=log)

    def init(**_):
        run = library.init(**SIZE, **training)
        torch.manual_seed(0)

        def track(**objects):
            run.track(**objects)
            tracked.update(objects)

        def predict(data, fn):
            outputs = run.predict(data, fn)
            seen["predictions"].append(torch.cat(outputs))
            return outputs

        def steps(data):
            return map(watched, run.steps(FixedDraws(data)))

        return _Overlay(run, track=track, predict=predict, steps=steps)

    script = str(EXAMPLES / f"{name}.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        patch.setattr(sys, "argv", [script, *WORDS[name]])
        patch.setitem(sys.modules, "ballast", _Overlay(library, init=init))
        runpy.run_path(script, run_name="__main__")
    return seen | {key: _numbers(each) for key, each in tracked.items()}


def _numbers(tracked):
    if isinstance(tracked, torch.optim.Optimizer):
        rates = [group["lr"] for group in tracked.param_groups]
        return {"state": tracked.state_dict()["state"], "rates": rates}
    return tracked.state_dict()


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, under, **replaced):
        vars(self).update(replaced, _under=under)

    def __getattr__(self, name):
        return getattr(self._under, name)
