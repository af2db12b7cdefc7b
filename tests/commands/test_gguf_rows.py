"""`--gguf`: a file is scored as llama.cpp would run it, or refused."""

import json
import shutil

import gguf
import numpy as np
import pytest

from dtypesweep import DtypesweepWarning, quantize, sweep
from tests.helpers import (
    CHECKPOINTS,
    DATA,
    MAMBA,
    QUICK,
    TEXT,
    copy_checkpoint,
    edit_json,
    edit_tensors,
)
from tests.hybrids import HYBRIDS, save_hybrid

pytestmark = pytest.mark.filterwarnings("ignore:the master is no better than chance")

MAMBA2 = CHECKPOINTS["mamba2"]
SCORED = {"text": TEXT, "max_tokens": 32, "backend": "cpu"}
RELEASED = json.loads((DATA / "gguf" / "expected.json").read_text())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "theirs.gguf"
    quantize(MAMBA, path, dtype="q8_0", fit="absmax", **SCORED)
    return path


def test_files_are_the_only_rows_unless_dtypes_are_named(cli, stored, tmp_path):
    twin = shutil.copy(stored, tmp_path)
    options = "--model", MAMBA, *QUICK, "--gguf", stored, "--format", "json"
    assert [row["dtype"] for row in cli(*options).json["results"]] == ["theirs.gguf"]
    run = cli(
        *options, "--gguf", twin, "--dtype", "int2", "--max-kl", 0.01, "--plot", tmp_path / "p.svg"
    )
    assert [row["dtype"] for row in run.json["results"]] == ["int2", str(stored), twin]
    assert run.json["recommended_options"] == ["--gguf", str(stored)]
    cli(*options, "--output", stored).assert_refused("overwrite")


def test_a_file_of_another_model_is_refused(cli, stored, tmp_path):
    cli("--model", MAMBA2, "--gguf", stored).assert_refused("another model", "architecture")
    cli("--model", CHECKPOINTS["falcon-mamba"], "--gguf", stored).assert_refused("another model")
    retrained, name = (
        copy_checkpoint("mamba", tmp_path / "m"),
        "backbone.layers.1.mixer.in_proj.weight",
    )
    edit_tensors(retrained, lambda tensors: tensors.update({name: tensors[name][::-1].copy()}))
    cli("--model", retrained, "--gguf", stored).assert_refused(name, "other values")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: b"", "not a GGUF file"),
        (lambda content: content[:1000], "truncated or damaged"),
        (lambda content: content[:-1000], "truncated or damaged"),
        (lambda content: content[:-1000] + b"\xff" * 1000, "NaN"),
        (lambda content: content.replace(b"blk.1.ssm_d", b"blk.1.ssm_q"), "no tensor"),
    ],
)
def test_a_damaged_file_is_refused(cli, stored, tmp_path, damage, words):
    (damaged := tmp_path / "d.gguf").write_bytes(damage(stored.read_bytes()))
    cli("--model", MAMBA, "--gguf", damaged).assert_refused("d.gguf", words)


@pytest.mark.parametrize(
    ("name", "doubt"), [("nemotron", "layer_norm_epsilon"), ("falcon", "attention_bias")]
)
def test_files_of_the_first_release_open_whole(name, doubt):
    folder, options = DATA / "gguf" / name, SCORED | {"max_tokens": 128, "tokenizer": MAMBA}
    with pytest.warns(DtypesweepWarning, match=doubt):
        report = sweep(model=folder, gguf=folder / "model.gguf", activations="float32", **options)
    (row,), then = report.results, RELEASED[name]
    assert (row.status, row.weights_digest) == ("pass", then["weights_digest"])
    assert (row.kl, row.perplexity) == pytest.approx((then["kl"], then["perplexity"]), rel=1e-4)


def rewrite(path, change, **splitting):
    """`change` alters the file's keys, less the architecture's name, and its tensors in place."""
    reader = gguf.GGUFReader(path)
    name = reader.get_field("general.architecture").contents()
    fields = {
        k: v
        for k, v in reader.fields.items()
        if not k.startswith(("GGUF.", "general.architecture"))
    }
    keys = {k.removeprefix(f"{name}."): field.contents() for k, field in fields.items()}
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    change(keys, tensors)
    writer = gguf.GGUFWriter(path.with_name("theirs.gguf"), name, **splitting)
    for key, value in keys.items():
        whole = key if key.startswith(("general.", "tokenizer.")) else f"{name}.{key}"
        writer.add_key_value(whole, value, gguf.GGUFValueType.get_type(value))
    for key, values in tensors.items():
        writer.add_tensor(key, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("theirs.gguf")


def saved(name, folder, **config):
    edit_json(save_hybrid(name, folder) / "config.json", **config)
    quantize(folder, folder / "m.gguf", dtype="float32", **SCORED)
    return folder / "m.gguf"


def stating(changes):
    return lambda keys, tensors: keys.update(changes)


def swapping(key):
    def change(keys, tensors):
        keys[key][100], keys[key][101] = keys[key][101], keys[key][100]

    return change


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 = {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}


@pytest.mark.parametrize(
    ("name", "config", "change", "words"),
    [
        (
            "nemotron",
            {},
            stating({"attention.head_count_kv": [0, 0, 0]}),
            "head_count_kv is 0 in layer 2",
        ),
        ("nemotron", {}, stating({"feed_forward_length": 96}), "feed_forward_length"),
        ("llama", {}, stating({"attention.head_count": 8}), "head_count"),
        ("llama", {}, lambda keys, _: keys.pop("attention.key_length"), "key_length"),
        ("llama", {}, stating({"rope.scaling.factor": 4.0}), "rope.scaling.factor"),
        (
            "llama",
            {},
            stating({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}),
            "rope.scaling",
        ),
        ("llama", LLAMA3, lambda _, tensors: tensors.pop("rope_freqs.weight"), "rope.scaling"),
        (
            "llama",
            {},
            lambda _, t: t.update({"rope_freqs.weight": np.full(12, 2, "f4")}),
            "rope.scaling",
        ),
        ("bamba", {}, stating({"rope.dimension_count": 16}), "rope.dimension_count"),
        ("nemotron-latent", {}, stating({"expert_group_count": 4}), "expert_group_count"),
        ("llama", {}, swapping("tokenizer.ggml.tokens"), "token 100"),
        ("llama", {}, swapping("tokenizer.ggml.merges"), "merges"),
        (
            "llama",
            {},
            lambda _, t: t.update({"blk.2.attn_norm.weight": np.ones(64, "f4")}),
            "also has",
        ),
    ],
)
def test_what_llama_cpp_obeys_is_compared(cli, tmp_path, name, config, change, words):
    theirs = rewrite(saved(name, tmp_path, **config), change)
    cli("--model", tmp_path, *QUICK, "--gguf", theirs).assert_refused("another model", words)


def with_a_draft_layer(keys, tensors):
    keys.update(block_count=4, nextn_predict_layers=1)
    keys["attention.head_count_kv"].append(2)
    keys["feed_forward_length"].append(32)
    tensors["blk.3.nextn.enorm.weight"] = tensors["blk.3.attn_norm.weight"] = np.ones(64, "f4")


@pytest.mark.parametrize(
    ("name", "config", "change"),
    [
        ("nemotron-experts", {}, with_a_draft_layer),
        ("llama", LLAMA3, stating({"rope.scaling.type": "none"})),
    ],
)
def test_what_changes_no_prediction_is_let_pass(tmp_path, name, config, change):
    (row,) = sweep(
        model=tmp_path, gguf=rewrite(saved(name, tmp_path, **config), change), **SCORED
    ).results
    assert (row.status, row.kl < 1e-10) == ("pass", True)


def test_a_split_file_is_one_row_and_its_parts_are_kept_safe(cli, tmp_path):
    rewrite(saved("granite", tmp_path), stating({}), split_max_tensors=15)
    first, second = sorted(tmp_path.glob("theirs-*"))
    options = "--model", tmp_path, *QUICK, "--format", "json", "--gguf"
    (row,) = cli(*options, first).json["results"]
    assert (row["kl"] < 1e-10, row["file_bytes"]) == (
        True,
        first.stat().st_size + second.stat().st_size,
    )
    cli(*options, first, "--output", second).assert_refused("overwrite")
    cli(*options, second.rename(tmp_path / "renamed.gguf")).assert_refused(
        "one of 2 parts", "name them"
    )
    cli(*options, first).assert_refused(second.name, "missing")


def test_the_converters_tied_falcon_is_scored_as_llama_cpp_runs_it(tmp_path):
    config = HYBRIDS["falcon-tied"][0]
    # That converter's file is the one that we write where the two multipliers are equal.
    theirs = saved("falcon-tied", tmp_path / "a", lm_head_multiplier=config["embedding_multiplier"])
    with pytest.warns(DtypesweepWarning, match="converter"):
        (row,) = sweep(
            model=save_hybrid("falcon-tied", tmp_path / "b"), gguf=theirs, **SCORED
        ).results
    assert row.perplexity == pytest.approx(
        sweep("f32", model=tmp_path / "a", **SCORED).master_perplexity, rel=1e-4
    )
    assert row.kl > 0.1
