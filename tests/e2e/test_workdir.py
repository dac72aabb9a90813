"""Code that travels with a job."""

import io
import os
import shutil
import subprocess
import tarfile

import pytest
from support.cluster import digest, probe

import ballast


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def listing(cluster, folder):
    spec = {
        "command": ["find", ".", "-not", "-type", "d", "-printf", r"%P\n"],
        "launch": "torchrun",
    }
    job = cluster.train(spec | {"workdir": str(folder)})
    return sorted(line["text"] for line in cluster.json("logs", job["id"])["lines"])


def test_ignore_files_are_honoured(cluster, tmp_path):
    kept = {
        ".gitignore": "*.log\n!keep.log\ndata/\n",
        ".ballastignore": "/notes/\n",
        "keep.log": "",
    }
    kept |= {"a/.gitignore": "secret\n", "a/notes/é x.py": "", "secret": ""}
    dropped = dict.fromkeys(["x.log", "a/data/y", "a/secret", "notes/z", "a/__pycache__/m.pyc"], "")
    write(tmp_path, kept | dropped)
    (tmp_path / "link").symlink_to("/nowhere")
    assert listing(cluster, tmp_path) == sorted([*kept, "link"])


def test_a_repositorys_rules_reach_its_subfolders_but_not_what_it_tracks(cluster, tmp_path):
    write(
        tmp_path,
        {".gitignore": "*.bin\n", "src/a.py": "", "src/big.bin": "", "src/tracked.bin": ""},
    )
    for words in (["init", "-q"], ["add", "-f", "src/tracked.bin"]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True)
    assert listing(cluster, tmp_path / "src") == ["a.py", "tracked.bin"]
    assert listing(cluster, tmp_path) == [".gitignore", "src/a.py", "src/tracked.bin"]


def test_a_folder_past_the_limit_is_refused_by_name(cluster, tmp_path):
    os.truncate(write(tmp_path, {"weights.pt": ""}) / "weights.pt", 1 << 40)
    error = cluster.cli(
        "submit", cluster.write(probe(spec={"workdir": str(tmp_path)})), status=1
    ).stderr
    assert "limit of 256" in error
    assert "weights.pt" in error


def test_a_resume_runs_the_same_code_even_without_the_database(cluster, new_cluster, tmp_path):
    def code(version):
        folder = write(
            tmp_path / "code", {"run": f"#!/bin/sh\necho version {version}\nexec probe-worker\n"}
        )
        (folder / "run").chmod(0o755)
        return folder

    spec = probe(steps=4, spec={"command": ["./run"], "workdir": str(code(1))})
    job = cluster.train(spec)
    code(2)
    job = cluster.resume(job, 1, "training.steps=8")
    assert job["same_bits"]
    assert cluster.cli("logs", job["id"]).stdout.count("version 1") == 2

    shutil.rmtree(tmp_path / "code")
    other = new_cluster().up(1)
    uri = job["latest_checkpoint"]["uri"]
    again = other.json("resume", "--from", uri, "--follow", "--set", "training.steps=12")
    assert "version 1" in other.cli("logs", again["id"]).stdout
    assert digest(again) == digest(cluster.train(probe()))

    cluster.cli("resume", job["id"], "--workdir", code(3), "--set", "training.steps=12")
    assert "workdir_digest changed" in cluster.wait(job["id"])["same_bits_ended_by"][0]
    assert "version 3" in cluster.cli("logs", job["id"]).stdout


@pytest.mark.parametrize(
    "entries",
    [["../../../../../x"], ["OUT/x"], ["a>OUT", "a/x"], ["a>OUT", "a/x>y"], ["a>OUT/x", "a"]],
)
def test_nothing_unpacks_outside_its_folder(cluster, tmp_path, entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for entry in entries:
            name, _, target = entry.replace("OUT", str(tmp_path)).partition(">")
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE if target else tarfile.REGTYPE, target
            tar.addfile(info, io.BytesIO())
    with cluster.client() as client:
        spec = {"command": ["true"], "launch": "torchrun", "max_restarts": 0, "workdir": "."}
        with pytest.raises(ballast.Error, match="cannot unpack the workdir"):
            client.run(spec | {"workdir_digest": client._upload(archive.getvalue())})
    assert list(tmp_path.iterdir()) == []
    assert [path for path in cluster.folder.rglob("x") if "draft" not in path.parts] == []
