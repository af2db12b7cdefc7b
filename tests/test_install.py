"""Installed outside the checkout, the package runs and has its kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import NO_GPUS, ROOT

SOURCES = "pyproject.toml README.md LICENSE .gitignore dtypesweep kernels"
PRINT_KERNELS = """
from dtypesweep.backends.gpu import rocm, source
print(source.KERNEL_FOLDER)
print(source.Program.of("scan").source(rocm.amd_target("gfx942")))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.mark.parametrize("route", ["wheel from sdist", "git"])
def test_an_installed_copy(tmp_path, route):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in SOURCES.split():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    if route == "git":
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in ("init",), ("add", "."), ("commit", "-m", "Import", "--no-gpg-sign"):
            run(*git, *step, cwd=source)
        package = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "build", cwd=source)  # builds the wheel from the sdist
        (package,) = source.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package)
    shutil.rmtree(source)

    outside = {"cwd": tmp_path, "env": os.environ | NO_GPUS | {"PYTHONPATH": str(site)}}
    assert run(site / "bin" / "dtypesweep", **outside).count(" PASS\n") == 34
    folder, program = run(sys.executable, "-c", PRINT_KERNELS, **outside).split("\n", 1)
    assert folder == str(site / "dtypesweep" / "_kernels")
    assert "Real softplus(" in program
    assert files_under(Path(folder)) == files_under(ROOT / "kernels")
