"""Which kernel serves a problem on each chip, and how its launch fills that chip."""

import pytest

from dtypesweep.backends.gpu import linear_plans, plans
from dtypesweep.backends.gpu.cuda import nvidia_target
from dtypesweep.backends.gpu.layout import Tiling
from dtypesweep.backends.gpu.linear_plans import Product
from dtypesweep.backends.gpu.rocm import amd_target
from dtypesweep.backends.gpu.weight_terms import weight_terms
from dtypesweep.backends.vendors import FASTEST
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.formats.storage import Storage

COMPUTE_UNITS = {"gfx90a": 110, "gfx942": 304, "gfx950": 256, "gfx1100": 96, "gfx1201": 64}


def plan(arch, dtype, tokens, kernels=FASTEST, shape=(4096, 4096), experts=0):
    product = Product(Tiling(Storage.of(dtype, "group:128"), *shape), tokens, experts=experts)
    return linear_plans.linear(product, kernels, amd_target(arch), COMPUTE_UNITS[arch])


@pytest.mark.parametrize("arch", COMPUTE_UNITS)
@pytest.mark.parametrize("kernels", ["portable", FASTEST])
@pytest.mark.parametrize("tokens", [1, 2, 9, 16, 64, 128, 2048])
def test_a_launch_leaves_few_compute_units_idle(arch, kernels, tokens):
    for dtype in "int4", "q4_k", "float16":
        assert plan(arch, dtype, tokens, kernels, (4096, 8192)).blocks > 0.6 * COMPUTE_UNITS[arch]


def test_one_token_has_more_blocks_on_a_larger_chip():
    assert [plan(arch, "q6_k", 1).blocks for arch in ("gfx1100", "gfx942")] == [128, 512]


def test_a_scan_gives_a_channel_more_threads_on_a_larger_chip():
    def threads(arch):
        scan = plans.scan(16, False, (1, 5120), amd_target(arch), COMPUTE_UNITS[arch])
        return scan.blocks * scan.threads // 5120

    assert [threads("gfx90a"), threads("gfx942")] == [8, 16]


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_a_batch_pays_for_no_more_than_15_tokens_of_padding(arch):
    for tokens in range(9, 129):
        assert -tokens % plan(arch, "int4", tokens, "portable").block_tokens < 16


@pytest.mark.parametrize(
    ("arch", "dtype", "tokens", "kernel"),
    [
        ("gfx942", "int4", 1, "linear_single"),
        ("gfx942", "int4", 3, "linear_matrix"),
        ("gfx942", "float32", 2048, "linear_matrix"),
        ("gfx1100", "int4", 1, "linear_vector"),
        ("gfx1100", "q4_k", 2048, "linear_matrix"),
        ("gfx1100", "q6_k", 2048, "linear_tiled"),
        ("gfx1100", "int4", 33, "linear_batch"),
        ("gfx1100", "int4", 64, "linear_matrix"),
        ("gfx1201", "q6_k", 2048, "linear_matrix"),
        ("gfx1201", "float32", 2048, "linear_tiled"),
    ],
)
def test_the_default_goes_by_target_format_and_size(arch, dtype, tokens, kernel):
    assert plan(arch, dtype, tokens).program.file == kernel
    if tokens > 2:
        assert plan(arch, dtype, tokens, "matrix").program.file == "linear_matrix"


def test_the_smoke_blocks_matrices_need_no_second_launch():
    assert plan("gfx942", "int4", 3, shape=(32, 8)).program.file == "linear_vector"


@pytest.mark.parametrize("target", [amd_target("gfx942"), nvidia_target("sm_90")])
@pytest.mark.parametrize("scale", ["group:128", "group:64"])
def test_block_formats_take_two_or_three_products(target, scale):
    dtypes = select_dtypes("gguf,nvfp4,nf4")
    products = {
        dtype.name: weight_terms(Storage.of(dtype, scale), target).products for dtype in dtypes
    }
    two = {"q2_k", "q3_k", "q4_k", "q5_k", "nvfp4"}
    assert products == {name: 2 if name in two else 3 for name in products}


@pytest.mark.parametrize("loads", [[1] * 5, [16, 16, 16], [17, 17, 1], [50], [17, 33, 1, 1, 49]])
def test_there_are_blocks_enough_however_tokens_choose(loads):
    product = Product(Tiling(Storage.of("int4"), 8, 8), sum(loads), experts=5)
    assert product.token_blocks(16) >= sum(-(-load // 16) for load in loads)
