"""Factors that move outliers between tensors, and files that hold them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

from dtypesweep import InputError, quantize, sweep
from dtypesweep.commands.quantize.quantizer import Quantizer
from dtypesweep.measure.metrics import language_metrics
from dtypesweep.report.quantize_view import quantize_view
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


@pytest.fixture
def factors_everywhere(monkeypatch):
    def drawn(search, as_written):
        random = np.random.default_rng(0)
        every = junctions(search._master.architecture)
        return {each.maker: nearest_factors(random.uniform(-3, 3, each.count)) for each in every}

    monkeypatch.setattr("dtypesweep.rounding.outliers.OutlierSearch.factors", drawn)


@pytest.mark.usefixtures("factors_everywhere")
@pytest.mark.parametrize("name", HYBRIDS)
def test_in_float32_a_file_with_any_factors_is_the_master_and_is_known_for_it(name, tmp_path):
    model, save = save_hybrid(name, tmp_path), tmp_path / "m.gguf"
    assert quantize(model, save, dtype="float32", **SCORED).results[0].kl < 1e-9
    assert sweep(model=model, gguf=save, **SCORED).ok


@pytest.mark.parametrize(
    ("runtime", "dtype", "activations"), [("llama.cpp", "q8_0", None), ("vllm", "int8", "int8")]
)
def test_outliers_are_found_and_moved(backend, runtime, dtype, activations, tmp_path):
    model = with_scaled_inputs(tmp_path / "m", 50, slice(None, None, 32))
    options = SCORED | {"backend": backend, "activations": activations}
    kind, save = ("quantized", "out") if runtime == "vllm" else ("gguf", "m.gguf")
    plain, moved = (
        quantize(model, tmp_path / save, runtime=runtime, dtype=dtype, rescale=rescale, **options)
        for rescale in (False, True)
    )
    assert (plain.rescaled, moved.rescaled) == (False, True)
    (row,) = sweep(model=model, **{kind: tmp_path / save}, **options).results
    assert row.kl == moved.results[0].kl < 0.25 * plain.results[0].kl
    assert "LoRA" in " ".join(quantize_view(moved).closing)


def test_norms_in_16_bits_take_their_factors_exactly(tmp_path, monkeypatch):
    def with_outliers(tensors):
        tensors[NORM][::16], tensors[NORM][1] = 20, -1
        tensors.update({name: tensor.astype(bfloat16) for name, tensor in tensors.items()})

    def noting(master, factors):
        norms.append(rescaled(master, factors).tensors[NORM].read()[0])
        return rescaled(master, factors)

    def measuring(quantizer, model, path):
        in_memory.append(language_metrics(quantizer._runner.run(model).scores, None).kl)
        return measure(quantizer, model, path)

    model, norms = save_hybrid("qwen-experts", tmp_path / "m"), []
    measure, in_memory = Quantizer.measure, []
    monkeypatch.setattr(Quantizer, "measure", measuring)
    edit_tensors(model, with_outliers)
    monkeypatch.setattr("dtypesweep.commands.quantize.quantizer.rescaled", noting)
    options = SCORED | {"runtime": "vllm", "dtype": "int8", "scale": "group:32"}
    (row,) = quantize(model, tmp_path / "out", **options).results
    assert row.kl == pytest.approx(in_memory[0], rel=1e-3)
    stored = load_file(tmp_path / "out" / "model.safetensors")[NORM]
    assert (stored.dtype, stored.max() < 15) == (bfloat16, True)
    np.testing.assert_allclose(stored.astype("f4") + 1, norms[0], rtol=1e-6)
    assert sweep(model=model, quantized=tmp_path / "out", **SCORED).ok


@pytest.mark.parametrize(
    "change",
    [2, np.linspace(0.9, 1.1, 128), 1 + (np.arange(128) < 50), np.arange(128) != 7],
    ids=["doubled", "tuned", "partly doubled", "one zeroed"],
)
def test_a_norm_that_differs_in_another_way_is_another_models(change, tmp_path):
    other, save = copy_checkpoint("mamba", tmp_path / "m"), tmp_path / "m.gguf"
    edit_tensors(other, lambda tensors: tensors["backbone.layers.1.norm.weight"].__imul__(change))
    quantize(other, save, dtype="float32", **SCORED)
    with pytest.raises(InputError, match=r"another model.*layers\.1\.norm"):
        sweep(model=MAMBA, gguf=save, **SCORED)
