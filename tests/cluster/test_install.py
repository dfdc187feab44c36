"""The nodes' installer, with real uv and pip, on wheels that the test makes."""

import os
import platform
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.slow


def make_wheel(name, version, files, requires=""):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, text)


def test_it_repairs_a_failed_run_and_then_changes_nothing():
    home, environment = Path.cwd(), Path("ray_ddp_env")
    script = (ROOT / "examples/clusters/node/install.sh").read_text()
    python = f"PYTHON_VERSION={platform.python_version()}"
    Path("install.sh").write_text(re.sub(r"PYTHON_VERSION=\S+", python, script))
    Path("wheels").mkdir()
    version = re.search(r"UV_VERSION=(\S+)", script)[1]
    uv = f'#!/bin/sh\nexec "{shutil.which("uv")}" "$@"\n'
    make_wheel("uv", version, {f"uv-{version}.data/scripts/uv": uv})
    make_wheel("upper", "1", {"upper.py": "import lower"}, "Requires-Dist: lower\n")
    for release in "12":
        make_wheel("lower", release, {"lower.py": f"print({release})"})
    variables = {
        "HOME": home,
        "PATH": f"{home / environment}/bin:{os.environ['PATH']}",  # as on a node
        **dict.fromkeys(["PIP_FIND_LINKS", "UV_FIND_LINKS"], home / "wheels"),
        **dict.fromkeys(["PIP_NO_INDEX", "UV_OFFLINE"], "1"),
        "PIP_CONFIG_FILE": os.devnull,
    }

    def install(pins):
        Path("requirements.txt").write_text(pins)
        return subprocess.run(["bash", "install.sh"], env=variables, capture_output=True, text=True)

    def files():
        return {path: path.lstat().st_mtime_ns for path in environment.rglob("*")}

    unpinned = install("upper==1\n")
    assert unpinned.returncode != 0
    assert "requires `lower`" in unpinned.stderr
    assert not (environment / "installed").exists()
    next(environment.rglob("upper.py")).unlink()  # as a run that was cut short may leave it

    mended = install("upper==1\nlower==1\n")
    assert mended.returncode == 0, mended.stderr
    assert subprocess.check_output([environment / "bin/python", "-c", "import upper"]) == b"1\n"
    before = files()
    assert install("upper==1\nlower==1\n").returncode == 0
    assert files() == before
