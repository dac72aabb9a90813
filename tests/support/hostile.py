"""A job whose every text would do harm if it were taken for markup, an escape or a formula."""

from support.scripts import python_job

HTML = "<img src=x onerror=alert(1)><a href=//example.invalid>x</a>"
ESCAPE = "\x1b]0;title\x07\x1b[2J"
FORMULA = '=HYPERLINK("x",1)'
METRICS = [f"eval_{HTML}", ESCAPE, FORMULA, 'quote" back\\ line\nend']

PROGRAM = f"""
import ballast, torch
print({HTML + ESCAPE!r})

def loss(model, batch):
    error = model(batch).square().sum()
    return ballast.Loss(error, weight=len(batch), metrics=dict.fromkeys({METRICS!r}, error))

ballast.fit(model=lambda: torch.nn.Linear(2, 1), data=torch.ones(64, 2), loss=loss)
"""


def hostile_job(**fields):
    optimizer = {"kind": "sgd", "lr": 0.01}
    return python_job("-c", PROGRAM, optimizer=optimizer, spec={"name": HTML}, **fields)
