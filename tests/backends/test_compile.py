"""The real compilers, with no GPU."""

import pytest

from dtypesweep.backends.gpu.cuda_occupancy import occupancy
from dtypesweep.backends.gpu.rocm import amd_target
from tests.helpers import command
from tests.hipsim.launcher import environment, find_toolchain

ONE_OF_EACH_KIND = "q4_k,float16,fp8e4m3,nf4,int3,uint4,binary"
EVERY_DTYPE_ON = "gfx942", "gfx1100"
TARGETS = "gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1151", "gfx1201"
KERNELS = {"embed", "encode", "fit_groups", "digest", "linear_vector", "linear_tiled", "rmsnorm"}
KERNELS |= {"conv", "scan", "rotary", "score", "stream", "copy_view", "sum_parts", "apply_gate"}
KERNELS |= {"zero_view", "gram", "activate", "scale_add", "take_rows", "add_rows", "route"}
KERNELS |= {"append_to_cache", "attention", "finish_attention", "scan_step", "linear_and_scan"}
KERNELS |= {"round_to_blocks", "round_to_floats", "linear_batch", "sort_pairs", "add_experts"}
KERNELS |= {"router_logit", "router_tile", "encode_blocks", "copy_stream", "draw_weights"}
KERNELS |= {"draw_tokens", "column_sums", "factor_corner", "factor_rows", "take_columns"}
KERNELS |= {
    "round_columns",
    "pack_codes",
    "delta_rule",
    "delta_step",
    "sigmoid_gate",
    "round_by_token",
    "derive_weights",
}
MATRIX_KERNELS = {"linear_matrix", "split_inputs", "scan_chunks", "split_chunks", "chunk_steps"}
MATRIX_KERNELS |= {"prepare_delta", "delta_chunks", "round_operand", "coarse_gram"}
# Waves on a SIMD, by the width of a wave. Two blocks of linear_tiled are 2 waves of 64 or 8 of 32.
LEAST_OCCUPANCY = {
    64: {"linear_vector": 2, "linear_tiled": 2, "linear_matrix": 2, "scan": 2},
    32: {"linear_vector": 6, "linear_tiled": 8, "linear_matrix": 4, "scan": 4},
}
LEAST_OCCUPANCY[64] |= {"linear_batch": 2, "linear_single": 3, "scan_chunks": 2, "scan_step": 8}
LEAST_OCCUPANCY[32] |= {"linear_batch": 6, "linear_single": 5, "scan_chunks": 5, "scan_step": 16}
for _least in LEAST_OCCUPANCY.values():
    _least["delta_chunks"], _least["delta_step"] = _least["scan_chunks"], _least["scan_step"]
# Their register files are too small for two blocks of linear_tiled.
FEW_REGISTERS = "gfx906", "gfx908", "gfx1030", "gfx1102", "gfx1150"
ONLY_WITH_EVERYTHING = "gfx908", "gfx1102", "gfx1150", "gfx1200"


def compiled(arch, dtypes, **env):
    options = "--arch", arch, "--dtype", dtypes, "--scale", "group:128", "--format", "json"
    run = command("compile", *options, env={"ROCM_PATH": find_toolchain() or ""} | env)
    assert run.code == 0, run.err + run.out[:3000]
    return run.json["results"]


@pytest.mark.toolchain
@pytest.mark.parametrize("arch", TARGETS)
def test_hiprtc_compiles_every_kernel_without_spills_and_with_the_planned_blocks(request, arch):
    usual = (
        "uint4,all,mxfp4,q2_k,q3_k,q5_1,iq4_xs,iq3_s,iq2_xs,nvfp4"
        if arch in EVERY_DTYPE_ON
        else ONE_OF_EACH_KIND
    )
    dtypes = "all,extended,gguf,iq,nvfp4" if request.config.getoption("everything") else usual
    # The simulator passes these to the real hipRTC, and its tests then find them compiled.
    rows = compiled(arch, dtypes, **environment(arch))
    assert_whole_and_lean(arch, rows)


@pytest.mark.toolchain
@pytest.mark.current_llvm
@pytest.mark.parametrize("arch", ["gfx950", "gfx942", "gfx1201", *ONLY_WITH_EVERYTHING])
def test_so_does_a_current_clang_as_rocm_7_has(request, arch):
    if arch in ONLY_WITH_EVERYTHING and not request.config.getoption("everything"):
        pytest.skip("only with --everything")
    through_clang = environment("gfx950")
    assert_whole_and_lean(arch, compiled(arch, ONE_OF_EACH_KIND, **through_clang))


def assert_whole_and_lean(arch, rows):
    matrix = MATRIX_KERNELS if amd_target(arch).matrix_cores else set()
    if amd_target(arch).multiplies_float16:
        matrix = matrix | {"linear_single"}
    # These are compiled only where the first dtype has no blocks, and for a codebook.
    assert {row["kernel"] for row in rows} - {"search_ranges", "round_vectors"} == KERNELS | matrix
    assert all(row["registers"] > 0 for row in rows)
    assert [row for row in rows if row["spilled_bytes"]] == []
    least = {} if arch in FEW_REGISTERS else LEAST_OCCUPANCY[amd_target(arch).wave]
    assert [row for row in rows if row["occupancy"] < least.get(row["kernel"], 1)] == []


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
    assert {row["kernel"] for row in rows} >= KERNELS - {"encode_blocks"} | {"search_ranges"}
    assert all(row["registers"] > 0 for row in rows)
    # Two blocks of linear_tiled and one of the others, with 8 warps or more to a block.
    least = {"linear_vector": 4, "linear_tiled": 4, "linear_matrix": 2, "scan": 2}
    least |= {"linear_batch": 2, "linear_single": 6, "scan_chunks": 3, "scan_step": 8}
    least |= {"delta_chunks": 2, "prepare_delta": 4, "delta_step": 8}
    assert [row for row in rows if row["occupancy"] < least.get(row["kernel"], 1)] == []


# The answers are those of NVIDIA's cuda_occupancy.h.
@pytest.mark.parametrize(
    ("capability", "threads", "registers", "shared_bytes", "warps"),
    [
        (90, 256, 128, 36864, 4),
        (90, 256, 135, 36864, 2),
        (90, 512, 72, 0, 4),
        (86, 256, 16, 0, 12),
        (86, 128, 16, 24576, 4),
        (75, 128, 16, 26624, 2),
        (999, 256, 16, 0, None),
    ],
)
def test_nvidia_occupancy_is_set_by_what_runs_out_first(
    capability, threads, registers, shared_bytes, warps
):
    assert occupancy(capability, threads, registers, shared_bytes) == warps


@pytest.mark.nvrtc
def test_a_gpu_before_turing_is_named():
    command("compile", "--arch", "sm_70").assert_refused("sm_70 is too old", "sm_75")
