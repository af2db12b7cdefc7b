import ctypes.util
from xml.etree import ElementTree

import pytest

from tests.helpers import NO_GPUS, command, python
from tests.hipsim.launcher import find_toolchain

pytest.importorskip("rocm.bindings.hip")


@pytest.fixture(params=["no library", pytest.param("no device", marks=pytest.mark.toolchain)])
def absent(request, tmp_path):
    """An environment with no usable ROCm, and the reason that it should give."""
    if request.param == "no device":
        return NO_GPUS | {"ROCM_PATH": find_toolchain()}, "no AMD device: hipErrorNoDevice"
    if ctypes.util.find_library("amdhip64"):
        pytest.skip("the system's loader finds a HIP runtime")
    return NO_GPUS | {"ROCM_PATH": tmp_path}, "cannot load the HIP runtime: libamdhip64.so"


@pytest.mark.parametrize(("dtype", "rows"), [("all", 34), ("float16", 1)])
def test_auto_skips_and_goes_on(absent, dtype, rows):
    run = command("--dtype", dtype, env=absent[0])
    skip, *lines, summary = run.out.splitlines()
    assert (run.code, run.err) == (0, "")
    assert skip.startswith(f"SKIP: ROCm unavailable ({absent[1]}")
    assert any(cure in skip for cure in ("; unset HIP_VISIBLE_DEVICES", "; install ROCm"))
    assert [line.split()[-1] for line in lines] == ["PASS"] * rows
    assert "backend=cpu" in summary


@pytest.mark.parametrize("subcommand", [(), ("check",), ("bench",)])
def test_rocm_alone_only_skips(absent, subcommand):
    run = command(*subcommand, "--backend", "rocm", env=absent[0])
    (line,) = run.out.splitlines()
    assert (run.code, run.err) == (0, "")
    assert line.startswith(f"SKIP: ROCm unavailable ({absent[1]}")


def test_documents_stay_valid(absent):
    run = command("--backend", "rocm", "--format", "json", env=absent[0])
    assert (run.json["backend"], run.json["results"]) == (None, [])
    assert run.err.startswith("SKIP: ROCm")
    auto = command("--dtype", "int4", "--format", "json", env=absent[0]).json
    assert [skip["backend"] for skip in auto["skipped"]] == ["rocm", "cuda"]
    assert command("--backend", "rocm", "--format", "csv", env=absent[0]).out.startswith("dtype,")


def test_require_gpu(absent):
    run = command("--require-gpu", env=absent[0])
    assert (run.code, run.out) == (3, "")
    assert absent[1] in run.err


def test_require_gpu_replaces_an_earlier_junit_file(absent, tmp_path):
    path = tmp_path / "check.xml"
    path.write_text('<testsuite errors="0"/>')
    assert command("check", "--require-gpu", "--junit", path, env=absent[0]).code == 3
    suite = ElementTree.parse(path).getroot()
    assert (suite.get("tests"), suite.get("errors")) == ("1", "1")
    assert absent[1] in suite.find("testcase/error").get("message")


def test_doctor_gives_cause_and_cure(absent):
    run = command("doctor", "--format", "json", env=absent[0])
    rocm, _, cpu = run.json["results"]
    assert (run.code, rocm["status"], cpu["status"]) == (0, "skip", "pass")
    assert absent[1] in rocm["message"]
    assert rocm["cure"]


def test_fail_on_skip_counts_a_gpu_that_was_skipped(absent):
    run = command("check", "--op", "score", "--fail-on-skip", env=absent[0])
    assert (run.code, "no GPU was available" in run.out) == (1, True)


def test_cuda_skips_alike():
    run = command("--backend", "cuda", env=NO_GPUS)
    assert run.code == 0
    assert run.out.startswith("SKIP: CUDA unavailable (")


def test_hip_python_cannot_be_imported():
    script = "import sys; sys.modules['rocm'] = None; import dtypesweep.__main__"
    run = python("-c", script, "--backend", "rocm")
    assert (run.code, run.out.count("\n")) == (0, 1)
    assert "hip-python cannot be imported" in run.out


def test_a_stray_versioned_library_does_not_hide_a_broken_one(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libamdhip64.so").write_text("broken")
    (tmp_path / "libamdhip64.so.5").touch()
    env = NO_GPUS | {"ROCM_PATH": tmp_path, "LD_LIBRARY_PATH": tmp_path}
    assert "libamdhip64.so: file too short" in command("--backend", "rocm", env=env).out


@pytest.mark.parametrize(
    "options", [(), ("--require-gpu",), ("--fail-on-skip",), ("--backend", "rocm")]
)
def test_every_gpu_of_none_is_a_plain_check(options):
    plain, every = (
        command("check", "--op", "score", *options, *more, env=NO_GPUS)
        for more in ((), ("--device", "all"))
    )
    assert (every.code, every.out.count("SKIP:"), every.out.count("PASS")) == (
        plain.code,
        plain.out.count("SKIP:"),
        plain.out.count("PASS"),
    )
