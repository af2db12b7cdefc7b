import numpy as np
import pytest

from dtypesweep import quantize, sweep
from dtypesweep.checkpoints.load import load_master
from dtypesweep.runtimes.llama_cpp.reader import read_gguf
from tests.helpers import TEXT, edit_json, edit_tensors
from tests.hybrids import HYBRIDS, save_hybrid

pytestmark = [
    pytest.mark.usefixtures("brief_calibration"),
    pytest.mark.filterwarnings("ignore:the master is no better than chance"),
]
BRIEFLY = {"text": TEXT, "max_tokens": 64, "backend": "cpu"}
EXPERTS = "backbone.layers.1.mixer.experts"


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_file_is_the_model_and_is_scored(tmp_path, name):
    model, path = save_hybrid(name, tmp_path / "m"), tmp_path / "m.gguf"
    report = quantize(model, path, dtype="float32", **BRIEFLY)
    (row,) = sweep(model=model, gguf=path, **BRIEFLY).results
    assert (row.status, row.file_bytes) == ("pass", path.stat().st_size)
    assert max(row.kl, report.results[0].kl) < 1e-10


def test_a_budget_is_kept_with_one_dtype_for_a_stack(backend, tmp_path):
    model, path = save_hybrid("granite-experts", tmp_path / "m"), tmp_path / "m.gguf"
    report = quantize(model, path, max_size=130_000, **BRIEFLY | {"backend": backend})
    assert 125_000 < path.stat().st_size <= 130_000
    stack = {dtype for name, dtype in report.plan.items() if "0.block" in name and "input" in name}
    assert (len(stack), len({*report.plan.values()}) > 1) == (1, True)


@pytest.mark.filterwarnings("ignore:.*no end token")
def test_an_expert_that_calibration_misses_is_rounded_well(monkeypatch, tmp_path):
    def shun_one(tensors):
        tensors["backbone.layers.1.mixer.gate.e_score_correction_bias"][:2] = -9, -0.3

    edit_tensors(model := save_hybrid("nemotron-latent", tmp_path / "m"), shun_one)
    # With no end token, the model writes one unbroken text for each window.
    tokenizer = model / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|endoftext|>", "<|unused|>"))
    master = load_master(model)

    def errors(fit):
        quantize(model, tmp_path / "m.gguf", dtype="q4_0", fit=fit, **BRIEFLY)
        tensors = read_gguf(tmp_path / "m.gguf", master).decoded.tensors
        names = (f"{EXPERTS}.{index}.down_proj.weight" for index in range(8))
        return np.array(
            [np.square(tensors[k].read() - master.tensors[k].read()).sum() for k in names]
        )

    shrunk = errors("gptq")
    assert shrunk[0] < errors("absmax")[0]
    # The second is seldom reached, and would move its errors to inputs that were merely missed.
    monkeypatch.setattr("dtypesweep.rounding.hessians._SHRINKAGE", 0)
    assert shrunk[1] < 0.95 * errors("gptq")[1]


def test_one_expert_cannot_be_pinned(cli, tmp_path):
    options = "--save", tmp_path / "m.gguf", "--dtype", "q4_0", "--set", "experts.3=f16"
    cli("quantize", "--model", save_hybrid("jamba", tmp_path / "m"), *options).assert_refused(
        "one tensor in llama.cpp"
    )


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("falcon-tied", {"mamba_norm_before_gate": True}, "norm_before_gate"),
        ("nemotron", {"time_step_limit": [0, 1]}, "time_step_limit"),
    ],
)
def test_what_llama_cpp_lacks_is_refused(cli, tmp_path, name, changes, words):
    edit_json(save_hybrid(name, tmp_path) / "config.json", **changes)
    options = "--save", tmp_path / "m.gguf", "--dtype", "f16"
    cli("quantize", "--model", tmp_path, *options).assert_refused(words)


def test_a_file_with_other_multipliers_is_another_model(cli, tmp_path):
    for name, key in ("granite", "residual_multiplier"), ("falcon", "lm_head_multiplier"):
        model, path = save_hybrid(name, tmp_path / name), tmp_path / f"{name}.gguf"
        quantize(model, path, dtype="float16", **BRIEFLY)
        edit_json(model / "config.json", **{key: 0.1})
        cli("--model", model, "--gguf", path).assert_refused("another model")
