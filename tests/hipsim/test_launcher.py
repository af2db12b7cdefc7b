"""scripts/hipsim, and the settings that apply to a whole process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hipsim import launcher

REPOSITORY = Path(__file__).parents[2]
SCRIPT = str(REPOSITORY / "scripts" / "hipsim")


def run(*command, **settings):
    variables = os.environ | settings
    return subprocess.run(
        command, env=variables, cwd=REPOSITORY, capture_output=True, text=True, check=False
    )


def run_python(code, **settings):
    pytest.importorskip("rocm.bindings.hip")
    return run(SCRIPT, "gfx942", sys.executable, "-c", code, **settings)


def test_without_a_toolchain(tmp_path):
    result = run(SCRIPT, "gfx942", "true", ROCM_PATH=str(tmp_path))
    assert result.returncode == 2
    assert "scripts/get-toolchain" in result.stderr


def test_unknown_target():
    result = run(SCRIPT, "gfx9000", "true")
    assert result.returncode == 2
    assert "choose from gfx906" in result.stderr


@pytest.mark.toolchain
def test_nested_use_passes_on_the_exit_status():
    result = run(SCRIPT, "gfx942", SCRIPT, "gfx1201", "sh", "-c", "echo $HIPSIM_ARCH; exit 7")
    assert (result.returncode, result.stdout) == (7, "gfx1201\n")


@pytest.mark.toolchain
def test_code_object_cache_is_the_callers_if_set(monkeypatch):
    monkeypatch.delenv("DTYPESWEEP_CACHE", raising=False)
    variables = launcher.environment("gfx942")
    assert Path(variables["DTYPESWEEP_CACHE"]).parent == Path(variables["HIPSIM_CACHE"])
    assert launcher.environment("gfx942", DTYPESWEEP_CACHE="mine")["DTYPESWEEP_CACHE"] == "mine"


@pytest.mark.toolchain
def test_code_object_runs_in_another_process_and_is_reported(tmp_path):
    code, report = tmp_path / "code", tmp_path / "report.json"
    prelude = "from tests.hipsim.harness import *\n"
    compiling = (
        f"open('{code}', 'wb').write(compile_source(KERNEL + ' void k() {{}}', 'gfx942')[0])"
    )
    assert run_python(prelude + compiling).returncode == 0
    running = f"""
module = ok(hip.hipModuleLoadData(open('{code}', 'rb').read()))
ok(launch(ok(hip.hipModuleGetFunction(module, b'k')), 1, 1))
hip.hipMalloc(4), hip.hipMalloc(4), hip.hipMalloc(4)
"""
    result = run_python(prelude + running, HIPSIM_REPORT=str(report), HIPSIM_FAIL="hipMalloc:2")
    assert result.returncode == 0, result.stderr
    written = json.loads(report.read_text())
    assert {kind: n for kind, n in written["live"].items() if n} == {"allocations": 2, "modules": 1}
    assert (written["calls"]["hipMalloc"], written["kernels"]) == (3, {"k": 1})


@pytest.mark.toolchain
def test_compiler_failure_can_be_injected():
    code = "from tests.hipsim.harness import *; compile_source('int x;', 'gfx942')"
    result = run_python(code, HIPSIM_FAIL="hiprtcCreateProgram")
    assert "HIPRTC_ERROR_INTERNAL_ERROR" in result.stderr


@pytest.mark.toolchain
def test_hipblaslt_can_be_hidden():
    pytest.importorskip("rocm.bindings.hipblaslt")
    code = "from rocm.bindings import hipblaslt; hipblaslt.hipblasLtCreate()"
    assert run_python(code).returncode == 0
    assert "failed to dlopen" in run_python(code, HIPSIM_HIPBLASLT="0").stderr
