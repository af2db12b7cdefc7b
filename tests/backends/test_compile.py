"""The real compilers, with no GPU."""

import pytest

from tests.helpers import WITHOUT_MATRIX_CORES, command
from tests.hipsim.launcher import find_toolchain

ONE_OF_EACH_KIND = "float16,fp8e4m3,nf4,int3,uint4,binary,q4_k"
EVERY_DTYPE_ON = "gfx942", "gfx1100"
TARGETS = "gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1151", "gfx1201"
KERNELS = {"embed", "encode", "fit_groups", "digest", "linear_vector", "linear_tiled", "rmsnorm"}
KERNELS |= {"conv", "scan", "rotary", "score", "stream", "copy_view", "sum_parts", "apply_gate"}
KERNELS |= {"zero_view", "gram", "activate", "scale_add", "take_rows", "add_rows", "route"}
KERNELS |= {"append_to_cache", "attention", "finish_attention"}


def compiled(arch, dtypes, **env):
    options = "--arch", arch, "--dtype", dtypes, "--scale", "group:128", "--format", "json"
    run = command("compile", *options, env={"ROCM_PATH": find_toolchain() or ""} | env)
    assert run.code == 0, run.err + run.out[:3000]
    return run.json["results"]


@pytest.mark.toolchain
@pytest.mark.parametrize("arch", TARGETS)
def test_hiprtc_compiles_every_kernel_without_spills(request, arch):
    usual = "all,mxfp4,q2_k,q3_k,q5_1,iq4_xs,nvfp4" if arch in EVERY_DTYPE_ON else ONE_OF_EACH_KIND
    rows = compiled(
        arch, "all,extended,gguf,nvfp4" if request.config.getoption("everything") else usual
    )
    matrix = set() if arch in WITHOUT_MATRIX_CORES else {"linear_matrix", "split_inputs"}
    assert {row["kernel"] for row in rows} == KERNELS | matrix
    assert all(row["registers"] > 0 for row in rows)
    assert [row for row in rows if row["spilled_bytes"]] == []


@pytest.mark.toolchain
@pytest.mark.parametrize("arch", ["gfx950", "gfx9999"])
def test_an_unknown_target_is_a_clear_error(arch):
    run = command("compile", "--arch", arch, "--dtype", "int4", env={"ROCM_PATH": find_toolchain()})
    if arch == "gfx950" and run.code == 0:
        pytest.skip("this toolchain knows gfx950")
    run.assert_refused(arch, "does not know that target")


@pytest.mark.nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_nvrtc_compiles_every_kernel(arch):
    rows = compiled(arch, "uint4")
    assert {row["kernel"] for row in rows} >= KERNELS
    assert all(row["registers"] > 0 for row in rows)


@pytest.mark.nvrtc
def test_a_gpu_before_turing_is_named():
    command("compile", "--arch", "sm_70").assert_refused("sm_70 is too old", "sm_75")
