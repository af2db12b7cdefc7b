"""Rounding activations as llama.cpp does, and what follows from it for a mix."""

import gguf
import numpy as np
import pytest

from dtypesweep import DtypesweepWarning, InputError, quantize, sweep
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.formats.activations import BFLOAT16, Q8_0, Q8_1, round_activations
from dtypesweep.runtimes.llama_cpp.activations import INPUT_FORMATS
from tests.helpers import (
    MAMBA,
    MAMBA2_256,
    QUICK,
    SCALED_MATRIX,
    TEXT,
    edit_tensors,
    with_scaled_inputs,
)
from tests.hybrids import save_hybrid

pytestmark = [
    pytest.mark.usefixtures("brief_calibration"),
    pytest.mark.filterwarnings("ignore:the master is no better than chance"),
]
SCORED = {"text": TEXT, "max_tokens": 256, "backend": "cpu"}


@pytest.mark.parametrize("rounding", [Q8_0, BFLOAT16], ids=lambda each: each.name)
def test_the_gguf_package_rounds_alike(rounding):
    x, kind = (
        np.random.default_rng(0).standard_normal((64, 256), "f4"),
        "Q8_0" if rounding.block else "BF16",
    )
    theirs = gguf.dequantize(
        gguf.quantize(x, gguf.GGMLQuantizationType[kind]), gguf.GGMLQuantizationType[kind]
    )
    np.testing.assert_array_equal(round_activations(x, rounding), theirs)


def test_only_a_sum_in_float16_overflows_this_soon():
    x = np.full((2, 32), [[2040], [2050]], "f4")
    assert np.isfinite(round_activations(x, Q8_1)).all(1).tolist() == [True, False]
    assert np.isfinite(round_activations(x, Q8_0)).all()


def test_every_type_that_can_be_read_has_a_rounding():
    assert {kind.name for kind in gguf.quants._type_traits} <= INPUT_FORMATS.keys()


def test_each_row_says_what_it_used_and_is_verified(backend):
    options = SCORED | {"model": MAMBA2_256, "backend": backend, "max_tokens": 32}
    plain, rounded = (
        sweep("int8,f32,bf16,q8_0,q6_k,q5_1", activations=each, **options)
        for each in (None, "llama.cpp")
    )
    assert (plain.ok, rounded.ok) == (True, True)
    assert (plain.settings["activations"], rounded.settings["activations"]) == (
        "float32",
        "llama.cpp",
    )
    assert [row.activations for row in rounded.results] == ["float32"] + 5 * ["llama.cpp"]
    moved = [a.checksum != b.checksum for a, b in zip(plain.results, rounded.results, strict=True)]
    assert moved == [False, False, True, True, True, True]


@pytest.mark.parametrize("name", ["granite-experts", "nemotron-latent", "falcon", "jamba"])
def test_every_linear_takes_rounded_inputs(monkeypatch, tmp_path, name):
    linear, is_rounded = CpuBackend.linear, []

    def watched(self, x, matrix, *others):
        if matrix.dtype == "bfloat16":
            is_rounded.append(np.array_equal(x, round_activations(x, BFLOAT16)))
        linear(self, x, matrix, *others)

    monkeypatch.setattr(CpuBackend, "linear", watched)
    assert sweep(
        "bf16", model=save_hybrid(name, tmp_path), activations="llama.cpp", seq_len=4, backend="cpu"
    ).ok
    assert set(is_rounded) == {True}


def test_a_backend_that_does_not_round_fails(monkeypatch):
    monkeypatch.setattr(CpuBackend, "round_activations", lambda self, x, _, out: self.copy(x, out))
    (row,) = sweep("q8_0", model=MAMBA, activations="llama.cpp", **SCORED).results
    assert (row.status, "rounding of activations" in row.message) == ("fail", True)


def test_the_option_is_shown_recommended_and_refused_where_it_cannot_apply(cli):
    options = "--model", MAMBA, *QUICK, "--activations", "llama.cpp", "--dtype"
    lines = cli(*options, "q8_0", "--max-kl", 1).out.splitlines()
    assert ["activations=llama.cpp" in line for line in lines[:2]] == [True, True]
    assert "--activations llama.cpp" in lines[-1]
    cli(*options, "int4").assert_refused("cannot apply")
    cli("--activations", "llama.cpp").assert_refused("needs a language model")
    with pytest.raises(InputError, match="activations must be"):
        sweep(activations="int4")


def test_a_row_that_overflows_names_the_matrix(backend, tmp_path):
    options = SCORED | {"model": with_scaled_inputs(tmp_path / "m", 2e4), "backend": backend}
    summed, plain = sweep("q5_1,q5_0", activations="llama.cpp", **options).results
    assert (summed.status, plain.status) == ("fail", "pass")
    assert f"inputs of {SCALED_MATRIX}" in summed.message


@pytest.mark.parametrize(
    ("factor", "dtype", "words"),
    [
        (2e4, "q4_1", "overflow float16"),
        (1e5, "f16", "overflow float16"),
        (1e8, "q8_0", "underflow q8_0"),
        (1e-5, "q8_0", "underflow float16"),
        (1e-7, "q4_0", "overflow q4_0"),
    ],
)
def test_one_dtype_that_cannot_hold_a_matrix_is_refused_with_a_cure(
    cli, tmp_path, factor, dtype, words
):
    model, path = with_scaled_inputs(tmp_path / "m", factor), tmp_path / "m.gguf"
    options = "quantize", "--model", model, "--save", path, *QUICK, "--dtype", dtype, "--fit", "mse"
    (run := cli(*options)).assert_refused(SCALED_MATRIX, words)
    assert not path.exists()
    assert cli(*options, "--set", run.err.split("'")[-2]).code == 0


def test_inputs_near_an_overflow_are_a_warning(tmp_path):
    with pytest.warns(DtypesweepWarning, match="would overflow"):
        assert quantize(
            with_scaled_inputs(tmp_path / "m", 1.5e4), tmp_path / "m.gguf", dtype="f16", **SCORED
        ).ok


@pytest.mark.parametrize("factor", [1e8, 1e-7])
def test_a_mix_finds_a_type_that_holds_the_matrix(backend, tmp_path, factor):
    model, options = with_scaled_inputs(tmp_path / "m", factor), SCORED | {"backend": backend}
    report = quantize(model, tmp_path / "m.gguf", max_size="450kB", **options)
    assert (report.plan[f"{SCALED_MATRIX}.weight"], report.results[0].kl < 0.05) == (
        "bfloat16",
        True,
    )


def test_a_matrix_with_an_outlier_gets_a_type_that_bears_it(tmp_path):
    model, path = with_scaled_inputs(tmp_path / "m", 300, channels=5), tmp_path / "m.gguf"
    # With this fit, the outlier is not moved.
    options = SCORED | {"max_size": "520kB", "fit": "mse"}
    blind = quantize(model, path, activations="float32", **options)
    (blind_in_llama_cpp,) = sweep(model=model, gguf=path, **SCORED).results
    aware = quantize(model, path, **options)
    assert ["float" in each.plan[f"{SCALED_MATRIX}.weight"] for each in (blind, aware)] == [
        False,
        True,
    ]
    assert aware.results[0].kl < blind_in_llama_cpp.kl / 2


def test_values_that_overflow_the_cache_are_refused(tmp_path):
    def rescale(tensors):
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1e5
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 1e5

    edit_tensors(save_hybrid("llama", tmp_path), rescale)
    with pytest.raises(InputError, match=r"values of layer 1.* overflow"):
        quantize(tmp_path, tmp_path / "m.gguf", dtype="float32", **SCORED)
