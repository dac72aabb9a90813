"""What in an own loop leans on the version of Python or of PyTorch. It needs no cluster."""

import itertools
import sys
from pathlib import Path

import torch

import ballast

sys.path.append(str(Path(__file__).parents[1]))
from support import changing, zoo


def through(steps):
    yield from steps


def ends_the_job(wrap, ending):
    run = ballast.init(global_batch=1, steps=9)
    run.track(model=torch.nn.Linear(1, 1))
    try:
        for step in wrap(run.steps([0])):
            if step.number == 2 and ending == "break":
                break
            if step.number == 2 and ending == "raise":
                raise KeyError
    except KeyError:
        pass
    return run.total_steps < 9


for wrap in (iter, lambda steps: (each for each in through(steps))):
    assert ends_the_job(wrap, "break")
    assert not ends_the_job(wrap, "raise")
assert ends_the_job(lambda steps: itertools.islice(steps, 2), "")

expected, _ = changing.train_plainly(changing.CASES, 3)
zoo.assert_close(changing.by_loop(changing.CASES, steps=3, **changing.TRAINING), expected.eval())
