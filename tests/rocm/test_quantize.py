"""The whole of `quantize` on the simulator, with its default kernels."""

import json

import pytest

from dtypesweep.spec.blocks import Experts, Mamba2, Routing
from tests.helpers import edit_tensors, python
from tests.hipsim.launcher import environment
from tests.hybrids import GRANITE, STACKED, granite, save_random

pytestmark = pytest.mark.toolchain

BRIEFLY = """
from dtypesweep.cli.main import main
from dtypesweep.commands.quantize import quantizer
from dtypesweep.inputs import calibration
from dtypesweep.rounding import calibrator, retries
from dtypesweep.runtimes.llama_cpp.writer import GgufWriter
calibration._LEAST_TOKENS, calibration._TOKENS_PER_INPUT, calibrator.WINDOW = 256, 0, 16
calibration._MOST_CARRYING_TOKENS, retries._MOST_TRIES = 0, 2
quantizer._SCORED_SAMPLE_TOKENS, GgufWriter.mixed_dtypes = {scored_tokens}, ("q4_1", "q8_0")
main()
"""


@pytest.fixture
def quantize(tmp_path):
    experts = Experts(expert=STACKED, routing=Routing(), router="router.layer", count=6)
    layers = granite({"block_sparse_moe": experts, "shared_mlp": STACKED})
    model = save_random(GRANITE | {"num_experts_per_tok": 2}, layers, tmp_path / "model")

    def run(backend, scored_tokens=512, **settings):
        options = "--model", model, "--max-size", "6bpw", "--seq-len", 8, "--backend", backend
        output = "--save", tmp_path / f"{backend}.gguf", "--format", "json"
        base = environment("gfx942", **{name: str(value) for name, value in settings.items()})
        script = BRIEFLY.format(scored_tokens=scored_tokens)
        return python("-c", script, "quantize", *options, *output, base=base)

    return run


def test_the_device_does_the_work_and_its_file_is_as_good_as_the_cpus(quantize, tmp_path):
    ours, cpus = quantize("rocm", HIPSIM_REPORT=tmp_path / "calls.json"), quantize("cpu")
    assert (ours.code, cpus.code) == (0, 0), ours.err + cpus.err
    assert ours.json["plan"] == cpus.json["plan"]
    assert ours.json["results"][0]["kl"] == pytest.approx(cpus.json["results"][0]["kl"], rel=0.1)
    calls = json.loads((tmp_path / "calls.json").read_text())
    steps = "draw_tokens column_sums gram factor_rows encode_blocks round_columns pack_codes"
    assert {*steps.split()} <= {*calls["kernels"]}
    assert not any(calls["live"].values())


def test_a_codebook_is_rounded_there_with_its_outliers_moved(tmp_path):
    def with_outliers(tensors):
        tensors["backbone.layers.0.norm.weight"][::32] *= 30
        tensors["backbone.layers.0.mixer.in_proj.weight"][:, ::32] /= 30

    layers = [[{"mixer": Mamba2(inner=512, states=16, heads=8, groups=2)}]]
    model = save_random({"model_type": "mamba2"}, layers, tmp_path / "model", 256)
    edit_tensors(model, with_outliers)
    options = "--model", model, "--dtype", "q8_0", "--set", "in_proj=iq3_xxs", "--seq-len", 16
    options += "--calibration-tokens", 1024, "--save", tmp_path / "m.gguf", "--format", "json"
    base = environment("gfx942", HIPSIM_REPORT=str(tmp_path / "calls.json"))
    script = BRIEFLY.format(scored_tokens=512)
    cpus, ours = (
        python("-c", script, "quantize", *options, "--backend", backend, base=base)
        for backend in ("cpu", "rocm")
    )
    assert (ours.code, cpus.code) == (0, 0), ours.err + cpus.err
    assert ours.json["results"][0]["kl"] == pytest.approx(cpus.json["results"][0]["kl"], rel=0.25)
    kernels = json.loads((tmp_path / "calls.json").read_text())["kernels"]
    assert {"round_vectors", "derive_weights"} <= {*kernels}


def test_a_device_that_fills_up_is_an_error_that_keeps_the_work(quantize, tmp_path):
    run = quantize("rocm", scored_tokens=16, HIPSIM_MEMORY=1_150_000)
    assert (run.code, (tmp_path / "rocm.gguf").exists()) == (1, False)
    assert "hipErrorOutOfMemory" in run.json["error"]
    assert run.json["saved_work"]["bytes"] > 0
