"""Wheels, and plain virtual environments outside the checkout to try them in."""

import os
import subprocess
import sys
from pathlib import Path

from support.cluster import Cluster

ROOT = Path(__file__).parents[2]
TORCHES = (ROOT / "deploy/wheel/torch-versions.txt").read_text().split()
CACHE = Path(sys.prefix).parent


def build_wheel(out, *flags):
    command = [ROOT / "dev", "wheel", "--out", out, *flags]
    return Path(subprocess.check_output(command, text=True).splitlines()[-1])


class Venv:
    """Nothing of the checkout or of its conda environment is on its paths."""

    def __init__(self, folder, python, *requirements, downloads=CACHE / "uv"):
        self.folder, self.downloads = folder, downloads
        prefix = CACHE / f"wheel/python-{python}"
        subprocess.run([ROOT / "tools/conda_install.sh", prefix, f"python={python}"], check=True)
        subprocess.run([prefix / "bin/python", "-m", "venv", "--without-pip", folder], check=True)
        self.paths = {"PATH": f"{folder}/bin:/usr/bin:/bin", "PYTHONPATH": ""}
        # With no bytecode, importing PyTorch takes four times as long.
        self.paths["PYTHONDONTWRITEBYTECODE"] = ""
        self.install(*requirements)

    def install(self, *requirements):
        env = os.environ | {"UV_CACHE_DIR": str(self.downloads)}
        command = ["uv", "pip", "install", "--quiet", "--python"]
        subprocess.run([*command, self.folder / "bin/python", *requirements], env=env, check=True)

    def run(self, *words, status=0, **environment):
        env = os.environ | self.paths | {"BALLAST_HOME": f"{self.folder}/home"} | environment
        done = subprocess.run(words, env=env, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def cluster(self, folder, **environment):
        return Cluster(folder, **self.paths | environment)
