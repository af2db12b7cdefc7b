"""ROCm's default kernels, and the self-test that decides them."""

import json
import os

import pytest

from tests.helpers import CHECKPOINTS, python
from tests.hipsim.launcher import environment
from tests.rocm.running import on_rocm, with_a_changed_kernel

pytestmark = pytest.mark.toolchain

SWEEP = "--model", CHECKPOINTS["mamba"], "--seq-len", 20, "--dtype", "int4"
ON_ROCM = "--backend", "rocm", "--require-gpu", "--format", "json"
MATRIX_CORES = "rocm/matrix_cores.h", "  vector = MULTIPLY("


def faulty(folder, wrong):
    """Gives a way to run a copy of the product whose every matrix instruction has this fault."""
    product = with_a_changed_kernel(folder / "product", *MATRIX_CORES, wrong)

    def run(*arguments, **settings):
        variables = environment("gfx942", HIPSIM_REPORT=str(folder / "calls.json"), **settings)
        done = python(
            "-P",
            "-m",
            "dtypesweep",
            *arguments,
            *ON_ROCM,
            base=variables,
            env={"PYTHONPATH": product},
        )
        return done, json.loads((folder / "calls.json").read_text())["kernels"]

    return run


def test_matrix_cores_are_the_default_and_either_set_can_be_forced(tmp_path):
    def kernels(*options):
        report = on_rocm("gfx942", *SWEEP, *options, HIPSIM_REPORT=tmp_path / "calls.json")
        launched = json.loads((tmp_path / "calls.json").read_text())["kernels"]
        return (
            report["kernels"],
            report["warnings"],
            {"linear_matrix", "linear_batch"} & {*launched},
        )

    assert kernels() == ("matrix", [], {"linear_matrix"})
    assert kernels("--kernels", "portable") == ("portable", [], {"linear_batch"})


def test_a_slight_fault_in_the_cores_makes_the_run_fall_back_and_check_fail(tmp_path):
    run = faulty(tmp_path, "  vector = 1.0001f * MULTIPLY(")
    default, launched = run(*SWEEP)
    (warning,), (row,) = default.json["warnings"], default.json["results"]
    assert (default.code, default.json["kernels"], row["status"]) == (0, "portable", "pass")
    assert "failed their self-test (error" in warning
    assert warning in default.err
    assert "linear_matrix" not in launched
    forced, _ = run(*SWEEP, "--kernels", "matrix")
    assert (forced.code, forced.json["warnings"]) == (1, [])
    assert run("check", "--op", "block", "--dtype", "int4", "--iterations", 1)[0].code == 1


def test_a_fault_that_would_lose_the_device_costs_only_the_self_test(tmp_path):
    run = faulty(tmp_path, "  *(volatile int*)64 = 1;\n  vector = MULTIPLY(")
    default, _ = run(*SWEEP)
    assert (default.code, default.json["kernels"]) == (0, "portable")
    assert "hipErrorIllegalAddress" in default.json["warnings"][0]


class TestVerdicts:
    @pytest.fixture
    def opened(self, tmp_path):
        """Gives the kernels and the warning that a device gets, with only compiled code cached."""
        assert on_rocm("gfx942", "--dtype", "int4")["kernels"] == "matrix"
        for entry in os.scandir(environment("gfx942")["DTYPESWEEP_CACHE"]):
            if entry.is_file() and entry.stat().st_size > 1000:
                os.symlink(entry.path, tmp_path / entry.name)
        script = """if True:
            import os
            from dtypesweep.backends.select import open_named
            from dtypesweep.verify import self_test
            self_test.PATIENCE_SECONDS = int(os.environ.get("PATIENCE", 300))
            with open_named("rocm", int(os.environ.get("DEVICE", 0))) as backend:
                print(self_test.with_proven_kernels(backend).kernels)"""

        def run(**settings):
            settings |= {"DTYPESWEEP_CACHE": str(tmp_path), "HIPSIM_DEVICES": "gfx942,gfx942"}
            done = python("-c", script, base=environment("gfx942", **settings))
            assert done.code == 0, done.err
            return done.out.strip(), done.err

        return run

    def test_a_pass_is_kept_for_that_device_and_driver_alone(self, opened):
        # Only the self-test launches anything here.
        aborting = {"HIPSIM_FAIL": "hipModuleLaunchKernel:1:-1"}
        assert opened() == opened(**aborting) == ("matrix", "")
        for change in {"DEVICE": "1"}, {"HIPSIM_VERSION": "70051831"}:
            kernels, warning = opened(**aborting, **change)
            assert (kernels, "its process died: Aborted" in warning) == ("portable", True)
            assert opened(**change) == (kernels, warning)

    def test_a_hang_is_a_failure(self, opened):
        kernels, warning = opened(HIPSIM_FAIL="hipModuleLaunchKernel:1:-2", PATIENCE="3")
        assert (kernels, "no result in 3 s" in warning) == ("portable", True)

    def test_trouble_of_another_kind_is_not_kept(self, opened):
        kernels, warning = opened(HIPSIM_FAIL="hipMalloc:0:2")
        assert (kernels, "could not be tested (hipMalloc failed" in warning) == ("portable", True)
        assert opened() == ("matrix", "")
