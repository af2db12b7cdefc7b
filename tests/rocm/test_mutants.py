"""`check` notices bugs that are planted in the real kernels."""

import pytest

from dtypesweep.backends.source import KERNEL_FOLDER
from tests.helpers import python
from tests.hipsim.launcher import environment

pytestmark = pytest.mark.toolchain

WRONG, FAULT = "fail: ", "hipErrorIllegalAddress"
# name: (op, file, right text, wrong text, what the first failure says)
MUTANTS = {
    "a dropped barrier": (
        "scan",
        "scan.hip",
        "now.b_and_c[i].c;\n    }\n    __syncthreads();",
        "now.b_and_c[i].c;\n    }",
        WRONG,
    ),
    "a wave taken for 32 wide": (
        "rmsnorm",
        "reduce.h",
        "reduce_lanes<WAVE>(value",
        "reduce_lanes<32>(value",
        WRONG,
    ),
    "a read past the end": ("rmsnorm", "rmsnorm.hip", "column < width ? x(", "true ? x(", FAULT),
    "only one tile fetched ahead": (
        "linear",
        "linear_vector.hip",
        "int i = 0; i < RUNS_AHEAD; ++i",
        "int i = 0; i < RUNS_AHEAD && (k_tile < warps || tile == 0); ++i",
        WRONG,
    ),
    "the first K-tile's scales": (
        "linear",
        "linear_tiled.hip",
        "cursor.stored_scales(column)",
        "cursor.stored_scales(column % K_TILE)",
        WRONG,
    ),
    "the first token's factor for all": (
        "linear",
        "linear_matrix.hip",
        "tokens.down[token]",
        "tokens.down[BLOCK_TOKENS == 64 ? 0 : token]",
        WRONG,
    ),
    "an expert's first pair taken for all": (
        "experts",
        "experts.h",
        "smaller(sorted[place], pairs - 1)",
        "smaller(sorted[place / 2 * 2], pairs - 1)",
        WRONG,
    ),
    "a batch's padding taken from the edge": (
        "linear",
        "linear_batch.hip",
        "is_padding ? 0 :",
        "false ? 0 :",
        WRONG,
    ),
    "a unit left off the sums": ("linear", "weight_terms.h", "sum * row.unit", "sum", WRONG),
    "another expert's bias": ("experts", "experts.h", "= expert.bias", "= table->bias", WRONG),
    "a split's inputs from the start": (
        "linear",
        "linear_matrix.hip",
        "matrix.k_tiles + work.first_k_tile;",
        "matrix.k_tiles + (BLOCK_TOKENS == 64 ? 0 : work.first_k_tile);",
        WRONG,
    ),
    "the last term dropped": (
        "linear",
        "linear_matrix.hip",
        "term = INPUT_TERMS - 1;",
        "term = INPUT_TERMS - 2;",
        WRONG,
    ),
    "a last band taken for a whole one": (
        "linear",
        "split_k.h",
        "row_block = in_band / band_width",
        "row_block = in_band / BAND",
        WRONG,
    ),
    "a stage that lands on the one being read": (
        "linear",
        "stream_by_threads.h",
        "land_stage(++stage)",
        "land_stage(stage++)",
        WRONG,
    ),
    "inputs left out of float16's range": (
        "linear",
        "terms.h",
        "if (!HALF_TERMS) return;",
        "return;",
        WRONG,
    ),
    "a K-tile's weights used again": (
        "linear",
        "linear_single.hip",
        "fetch(rows, k_tile + i + DEPTH,",
        "fetch(rows, k_tile + i,",
        WRONG,
    ),
    "a chunk that sees its future": (
        "scan",
        "prepare_chunks.hip",
        "across <= down + i ?",
        "across <= down + i + 1 ?",
        WRONG,
    ),
    "a chunk's state left undecayed": (
        "scan",
        "scan_chunks.hip",
        "fmaf(decay, h[tile][i],",
        "fmaf(1.0f, h[tile][i],",
        WRONG,
    ),
    "a delta chunk that forgets what the state recalls": (
        "delta",
        "delta_chunks.hip",
        "fmaf(-decays.at[i],",
        "fmaf(0.0f,",
        WRONG,
    ),
    "a triangle solved before it is whole": (
        "delta",
        "prepare_delta.hip",
        "__syncthreads();\n    if (threadIdx.x < CHUNK) solve",
        "if (threadIdx.x < CHUNK) solve",
        WRONG,
    ),
    "a delta step that recalls from the undecayed state": (
        "delta",
        "delta_step.hip",
        "-decay * key_factor",
        "-key_factor",
        WRONG,
    ),
    "a step that counts its last state twice": (
        "scan",
        "channel_step.h",
        "if (is_own(s)) y =",
        "y =",
        WRONG,
    ),
    "a convolution's past left unshifted": (
        "step",
        "row_finish.h",
        "past(i - 1) = window[i];",
        "past(i) = window[i];",
        WRONG,
    ),
    "a fused projection's bias dropped": (
        "step",
        "linear_and_scan.hip",
        "Sum()) + start;",
        "Sum());",
        WRONG,
    ),
    "padding taken from the edge": (
        "linear",
        "linear_tiled.hip",
        "is_padding ? 0.0f",
        "false ? 0.0f",
        WRONG,
    ),
    "a naive softplus": (
        "scan",
        "activations.h",
        "fmaf(s, series, fmaxf(x, 0.0f))",
        "logf(1.0f + small) + fmaxf(x, 0.0f)",
        WRONG,
    ),
    "a silu that cancels": (
        "conv",
        "activations.h",
        "x * (x < 0.0f ? small : 1.0f) * fast_reciprocal(1.0f + small)",
        "x < 0 ? x - x / (1 + small) : x / (1 + small)",
        WRONG,
    ),
    "the last of equal peaks": (
        "score",
        "score.hip",
        "row[i] > own.value",
        "row[i] >= own.value",
        WRONG,
    ),
    "a key from the future": (
        "attention",
        "attention.hip",
        "last_key[i] + 1 -",
        "last_key[i] + 2 -",
        WRONG,
    ),
    "parts merged unweighted": (
        "attention",
        "attention.hip",
        "weight(part[HEAD_WIDTH], peak)",
        "weight(peak, peak)",
        WRONG,
    ),
    "one expert too many": ("route", "route.hip", ">= routing.chosen", "> routing.chosen", WRONG),
    "half a block's largest input": (
        "activations",
        "round_activations.hip",
        "reduce_lanes<LANES>(largest",
        "reduce_lanes<LANES / 2>(largest",
        WRONG,
    ),
    "a lane's own range": (
        "state",
        "rounded_scan.hip",
        "high = reduce_lanes<LANES>(high",
        "high = reduce_lanes<1>(high",
        WRONG,
    ),
    "only a thread's last scale hashed": (
        "encode",
        "digest.hip",
        "scales +=",
        "scales =",
        ": hashes",
    ),
    "a diagonal block mirrored": ("gram", "gram.hip", " || first_column == first_row", "", WRONG),
    "no mirror image": (
        "coarse_gram",
        "coarse_gram.hip",
        "if (is_mirrored) each",
        "if (0) each",
        WRONG,
    ),
    "a pivot read too soon": (
        "factor",
        "factor_rows.hip",
        "least_pivot));\n    __syncthreads();",
        "least_pivot));",
        WRONG,
    ),
    "a state recalled before it decays": (
        "delta",
        "delta_rule.hip",
        "fmaf(-decay,",
        "fmaf(-1.0f,",
        WRONG,
    ),
    "no least pivot": ("factor", "factor_rows.hip", "fmaxf(left, least_pivot)", "left", WRONG),
    "a column pulled by its own error": ("gptq", "round_columns.hip", " && own != i", "", WRONG),
    "a code's first bits lost": ("layout", "by_column.hip", "code >> -bit", "0", WRONG),
    "the last warp's peak": (
        "columns",
        "column_sums.hip",
        "fmaxf(peak, peaks[i][lane])",
        "peaks[i][lane]",
        WRONG,
    ),
    "a barred token drawn": ("sample", "draw_tokens.hip", "token >= 0", "token > 1", WRONG),
    "a counter not stepped": ("preset", "make_weights.hip", "key, i + 1", "key, i", WRONG),
    "the first group's range": ("encode", "encode.hip", "group_of(column)", "0", ": values ["),
}
# One in each linear kernel, and one of each way of going wrong.
IN_EVERY_RUN = 8


def pytest_generate_tests(metafunc):
    count = None if metafunc.config.getoption("everything") else IN_EVERY_RUN
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", list(MUTANTS)[:count])


def test_every_bug_still_has_its_place_in_a_kernel():
    places = {
        name: next(KERNEL_FOLDER.rglob(file)).read_text().count(right)
        for name, (_, file, right, *_) in MUTANTS.items()
    }
    assert places == dict.fromkeys(MUTANTS, 1)


def test_a_planted_bug_is_noticed(name):
    op, *change, words = MUTANTS[name]
    run = python("-m", "tests.rocm.mutate", *change, "uint4", op, base=environment("gfx942"))
    assert run.code == 0, run.err
    assert words in run.out
