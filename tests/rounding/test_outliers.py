"""Factors that move outliers between tensors, and files that hold them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from dtypesweep import InputError, quantize, sweep
from dtypesweep.spec.rescaling import junctions, nearest_factors, rescaled
from tests.helpers import (
    MAMBA,
    TEXT,
    copy_checkpoint,
    edit_tensors,
    with_scaled_inputs,
)
from tests.hybrids import HYBRIDS, save_hybrid

pytestmark = [
    pytest.mark.usefixtures("brief_calibration"),
    pytest.mark.filterwarnings("ignore:the master is no better than chance"),
]

SCORED = {"text": TEXT, "max_tokens": 128, "backend": "cpu"}
NORM = "model.layers.0.input_layernorm.weight"
CHOOSE_FACTORS = "dtypesweep.rounding.outliers.OutlierSearch.factors"


@pytest.fixture
def factors_everywhere(monkeypatch):
    def drawn(search, held):
        random = np.random.default_rng(0)
        every = junctions(search._master.architecture)
        return {each.maker: nearest_factors(random.uniform(-3, 3, each.count)) for each in every}

    monkeypatch.setattr(CHOOSE_FACTORS, drawn)


@pytest.mark.usefixtures("factors_everywhere")
@pytest.mark.parametrize("name", HYBRIDS)
def test_in_float32_a_file_with_any_factors_is_the_master_and_is_known_for_it(name, tmp_path):
    model, save = save_hybrid(name, tmp_path), tmp_path / "m.gguf"
    assert quantize(model, save, dtype="float32", **SCORED).results[0].kl < 1e-9
    assert sweep(model=model, gguf=save, **SCORED).ok


@pytest.mark.parametrize(
    ("runtime", "dtype", "activations"), [("llama.cpp", "q8_0", None), ("vllm", "int8", "int8")]
)
def test_outliers_are_found_and_moved(backend, runtime, dtype, activations, tmp_path, monkeypatch):
    model = with_scaled_inputs(tmp_path / "m", 50, slice(None, None, 32))
    options = SCORED | {"backend": backend, "activations": activations}

    def kl(name):
        save = tmp_path / (name + ".gguf" * (runtime != "vllm"))
        (row,) = quantize(model, save, runtime=runtime, dtype=dtype, **options).results
        kind = "quantized" if runtime == "vllm" else "gguf"
        assert sweep(model=model, **{kind: save}, **options).results[0].kl == row.kl
        return row.kl

    moved = kl("moved")
    monkeypatch.setattr(CHOOSE_FACTORS, lambda *_: {})
    assert moved < 0.25 * kl("plain")


def test_norms_in_16_bits_take_their_factors_exactly(tmp_path, monkeypatch):
    def with_outliers(tensors):
        tensors[NORM][::16] = 20
        tensors.update({name: tensor.astype(bfloat16) for name, tensor in tensors.items()})

    def noting(master, factors):
        norms.append(rescaled(master, factors).tensors[NORM].read()[0])
        return rescaled(master, factors)

    model, norms = save_hybrid("qwen", tmp_path / "m"), []
    edit_tensors(model, with_outliers)
    monkeypatch.setattr("dtypesweep.commands.quantize.quantizer.rescaled", noting)
    quantize(model, tmp_path / "out", runtime="vllm", dtype="int8", scale="group:32", **SCORED)
    stored = load_file(tmp_path / "out" / "model.safetensors")[NORM]
    assert (stored.dtype, stored.max() < 15) == (bfloat16, True)
    np.testing.assert_allclose(stored.astype("f4") + 1, norms[0], rtol=1e-6)
    assert sweep(model=model, quantized=tmp_path / "out", **SCORED).ok


@pytest.mark.parametrize("change", [2, np.linspace(0.9, 1.1, 128)], ids=["doubled", "tuned"])
def test_a_norm_that_differs_in_another_way_is_another_models(change, tmp_path):
    other, save = copy_checkpoint("mamba", tmp_path / "m"), tmp_path / "m.gguf"
    edit_tensors(other, lambda tensors: tensors["backbone.layers.1.norm.weight"].__imul__(change))
    quantize(other, save, dtype="float32", **SCORED)
    with pytest.raises(InputError, match=r"another model.*layers\.1\.norm"):
        sweep(model=MAMBA, gguf=save, **SCORED)
