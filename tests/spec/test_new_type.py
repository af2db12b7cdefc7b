"""A new model type is one file, as docs/architecture.md says."""

import re

import pytest

from dtypesweep.spec.blocks import Attention, Mlp
from tests.helpers import ROOT, TEXT, command, copy_product
from tests.hybrids import save_random
from tests.llama_cpp.programs import assert_matches

SCORED = "--text", TEXT, "--max-tokens", 64, "--backend", "cpu", "--format", "json"


@pytest.fixture
def product(tmp_path):
    manual = (ROOT / "docs" / "architecture.md").read_text()
    (source,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    (copy_product(tmp_path) / "dtypesweep" / "spec" / "types" / "new.py").write_text(source)
    return tmp_path


def save(folder, model_type, biased=("q_proj", "k_proj", "v_proj")):
    attention = Attention(heads=4, kv_heads=2, head_width=16, biased=biased)
    layers = [[{"self_attn": attention}, {"mlp": Mlp(hidden=96)}]] * 2
    config = save_random({"model_type": "llama"}, layers, folder) / "config.json"
    config.write_text(config.read_text().replace("llama", model_type))
    return folder


def test_it_is_swept(product):
    report = command("--model", save(product / "m", "biased_llama"), *SCORED, cwd=product).json
    assert [row["status"] for row in report["results"]] == ["pass"] * 34
    assert report["settings"]["model"].startswith("biased_llama:")


def test_its_biases_are_required(product):
    run = command("--model", save(product / "m", "biased_llama", biased=()), *SCORED, cwd=product)
    run.assert_refused("qkv_bias", "q_proj.bias")


def test_a_type_that_no_runtime_knows_is_refused(product):
    file = product / "dtypesweep" / "spec" / "types" / "new.py"
    file.write_text(file.read_text().replace('runs_as="llama",', ""))
    model = "--model", save(product / "m", "biased_llama")
    run = command("quantize", *model, "--dtype", "q8_0", "--save", "m.gguf", cwd=product)
    run.assert_refused("the type biased_llama")


@pytest.mark.llama_cpp
def test_llama_cpp_matches_its_file(product):
    model = "--model", save(product / "m", "biased_llama"), "--dtype", "float32"
    assert command("quantize", *model, *SCORED, "--save", "m.gguf", cwd=product).code == 0
    assert_matches(product / "m.gguf", save(product / "same weights", "llama"))
