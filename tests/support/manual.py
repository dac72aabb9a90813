"""The manual's pages, and the commands in them."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [re.sub(r"\s+#.*", "", line) for line in lines if line.strip()]


def first_script():
    return blocks("docs/first-run.md", "python")[0]


def shell(cluster, line, status=0):
    """Runs a line as the cluster's user would type it."""
    options = {"capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(["bash", "-c", line], env=cluster.env, cwd=cluster.folder, **options)
    assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}"
    return done
