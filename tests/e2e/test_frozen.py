"""Files that have not changed are shared between a job's checkpoints."""

import shutil
from pathlib import Path

import pytest
from support.cluster import digest, probe
from support.marks import long_except
from support.scripts import kill_and_resize, script

EVERY_STEP = {"keep_every_steps": 1}


def frozen(**fields):
    return probe("width=1100", "frozen", **{"steps": 3, "checkpoint": EVERY_STEP} | fields)


def saved(cluster, job):
    checkpoints = cluster.json("checkpoint", "list", job["id"])["checkpoints"]
    return {each["step"]: Path(each["uri"]) for each in checkpoints}


def files_of(cluster, uri, prefix):
    """The inodes that hold the tensors whose names begin so."""
    tensors = cluster.json("checkpoint", "inspect", uri)["tensors"]
    names = {c["file"] for t in tensors if t["name"].startswith(prefix) for c in t["chunks"]}
    assert names
    return {(uri / name).stat().st_ino for name in names}


def new_bytes(uri, before):
    old = {each.stat().st_ino for each in before.iterdir()}
    return sum(each.stat().st_size for each in uri.iterdir() if each.stat().st_ino not in old)


def flip(file):
    with file.open("r+b") as stream:
        stream.seek(100_000)
        byte = stream.read(1)[0]
        stream.seek(100_000)
        stream.write(bytes([byte ^ 1]))


def test_later_checkpoints_write_what_changed_and_each_outlives_the_others(cluster, tmp_path):
    job = cluster.resume(cluster.train(frozen(workers=3)), 2, "training.steps=5")
    uris = saved(cluster, job)
    assert [new_bytes(uris[step + 1], uris[step]) < 200_000 for step in range(1, 5)] == [True] * 4
    assert cluster.events(job["id"], "WARNING") == []

    # It has no earlier checkpoint, so it writes every file.
    (whole,) = saved(cluster, cluster.train(frozen(steps=4, checkpoint=None))).values()
    for step in (1, 2, 3, 5):
        shutil.rmtree(uris[step])
    cluster.cli("checkpoint", "export", uris[4], tmp_path / "model.safetensors")
    assert "same bits" in cluster.cli("checkpoint", "diff", uris[4], whole).stdout
    parts = [{f.name: f.read_bytes() for f in uri.glob("part-*")} for uri in (uris[4], whole)]
    assert parts[0] == parts[1]


@pytest.mark.parametrize("harm", long_except(["flip", "cut", "delete"], "flip", "delete"))
def test_a_damaged_file_is_not_handed_on(cluster, faults, harm):
    spec = frozen(steps=10**9, checkpoint={"every_steps": 10**8, "keep": 9}, workers="1:2")
    job = cluster.submit(spec | {"command": [*spec["command"], faults.option]})
    cluster.await_training(job, 2)
    cluster.cli("pause", job)
    cluster.cli("resume", job)
    cluster.await_training(job, 2)
    (first,) = saved(cluster, {"id": job}).values()
    file = first / "part-00001.safetensors"
    {"flip": flip, "cut": lambda _: file.write_bytes(b""), "delete": Path.unlink}[harm](file)
    cluster.cli("checkpoint", "verify", first, status=1)

    second = Path(cluster.json("pause", job)["latest_checkpoint"]["uri"])
    cluster.cli("checkpoint", "verify", second)
    assert (second / "part-00002.safetensors").samefile(first / "part-00002.safetensors")
    warnings = cluster.events(job, "WARNING")
    assert len(warnings) == (harm != "delete")
    assert all(f"{file} is damaged" in each for each in warnings)
    shutil.copyfile(second / file.name, file)
    cluster.cli("checkpoint", "verify", first)


LOOP = """
    run = ballast.init(global_batch=6, replicas=3, loader_workers=0, steps=6)
    def layer():
        return nn.Linear(200, 200).requires_grad_(False)
    model = nn.Sequential(layer(), layer(), nn.Linear(200, 1))
    reference, teacher, edited = layer(), layer(), layer()
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, reference=reference, teacher=teacher, edited=edited, optimizer=optimizer)
    for step in run.steps(torch.randn(12, 200)):
        if step.number == 3:
            model[1].requires_grad_(True)
        step.backward(lambda batch: model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        teacher.weight.lerp_(reference.weight, 0.1)
        if step.number == 4:
            edited.weight.data[7, 7] += 1
"""


def test_content_decides_through_a_kill_and_a_resize(cluster, tmp_path):
    spec = script(tmp_path, LOOP)
    job = kill_and_resize(cluster, spec | {"checkpoint": EVERY_STEP}, tmp_path / "gates")
    assert digest(job) == digest(cluster.train(spec))
    uris = saved(cluster, job)

    def written_at(prefix):
        files = [set()] + [files_of(cluster, uris[step], prefix) for step in range(1, 7)]
        return [step for step in range(1, 7) if files[step] != files[step - 1]]

    assert written_at("state/reference/") == [1]
    assert written_at("state/teacher/") == [1, 2, 3, 4, 5, 6]
    assert written_at("state/edited/") == [1, 5]
    assert written_at("model/0.") == [1, 4]
    assert written_at("model/1.") == [1, 4, 5, 6]
