"""The manual's links, and a day's work that uses nothing but its commands."""

import re

import pytest
import torch
from support.manual import PAGES, ROOT, blocks, commands, first_script, shell
from torch import nn


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        text = re.sub(r"```.*?```|`[^`\n]*`(?!\])", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


# In place of the first run's made-up tensors: rows of a file, which are parsed as they are read.
FROM_A_FILE = """
class Rows:
    lines = open("rows.csv").read().splitlines()

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        if os.path.exists("slow"):
            time.sleep(0.002)
        row = torch.tensor([float(cell) for cell in self.lines[index].split(",")])
        return row[:8], row[8:]


data = Rows()
"""


def test_a_days_work(new_cluster):
    cluster = new_cluster()
    documented = {line for page in PAGES for line in commands(page)}

    def do(line, status=0):
        assert line in documented
        return shell(cluster, line, status)

    inputs = torch.randn(2048, 8, generator=torch.Generator().manual_seed(0))
    table = torch.cat([inputs, inputs.sin().sum(1, keepdim=True)], 1)
    rows = [",".join(map(repr, row)) for row in table.tolist()]
    file = cluster.folder / "rows.csv"
    file.write_text("\n".join(rows))
    script, count = re.subn(r"inputs = .*\ndata = .*\n", lambda _: FROM_A_FILE, first_script())
    assert count == 1
    script += 'torch.save(test_set.indices, "held_out.pt")\n'
    (cluster.folder / "train.py").write_text("import os, time\n" + script)

    # A sweep, and a comparison.
    do("ballast up")
    ids = do("ballast submit --grid lr=0.1,0.01,0.001 -- python train.py --lr {lr}").stdout.split()
    do("ballast wait 'train-lr=*'")
    lowest = [min(v["eval_loss"] for _, v in cluster.values(j) if "eval_loss" in v) for j in ids]
    said = do("ballast compare 'train-lr=*' --metric eval_loss").stdout
    assert re.search(r"--lr 0\.1 .*--lr 0\.01 .*--lr 0\.001\n", said)
    best_row = next(line for line in said.splitlines() if line.startswith("eval_loss best"))
    assert re.findall(r"(\S+) at \d+", best_row) == [f"{each:.4g}" for each in lowest]
    ranking = do("ballast list --sort eval_loss --metric lr").stdout.splitlines()[1:]
    last = {job: cluster.status(job)["metrics"]["eval_loss"] for job in ids}
    assert [line.split()[0] for line in ranking] == sorted(ids, key=last.get)

    # A bad sample is found and mended.
    file.write_text("\n".join([*rows[:1234], "n/a", *rows[1235:]]))
    do("ballast run --workers 1 -- python train.py", status=1)
    said = do("ballast status train").stdout
    assert re.search(r"ValueError: .*'n/a' \(in step \d+, .* 1234 of the whole dataset\)", said)
    file.write_text("\n".join(rows))
    (cluster.folder / "slow").touch()
    do("ballast resume train")

    # The rate is lowered while it runs, and it is then made longer.
    cluster.await_training("train", 1)
    lowered = int(
        re.search(r"paused at step (\d+)", do("ballast resume train --lr-scale 0.1").stderr)[1]
    )
    (cluster.folder / "slow").unlink()
    assert cluster.wait("train")["step"] == 280
    assert "training.lr_scale changed from unset to 0.1" in do("ballast events train").stdout
    do("ballast resume train --set training.epochs=20")
    assert cluster.wait("train")["step"] == 560
    values = cluster.values("train")
    rates = [0.01 * 0.9 ** (i // 28) * (0.1 if i >= lowered else 1) for i in range(560)]
    assert [each["lr"] for _, each in values] == pytest.approx(rates)

    # The best weights, in plain PyTorch, with the cluster down.
    cluster.cli("down")
    do("ballast checkpoint export train@best model.pt")
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(cluster.folder)
        exec(blocks("docs/results.md", "python")[0])
        held_out = table[torch.load("held_out.pt")]
    loss = nn.functional.mse_loss(model(held_out[:, :8]), held_out[:, 8:]).item()
    assert loss == pytest.approx(min(v["eval_loss"] for _, v in values if "eval_loss" in v), 1e-5)
