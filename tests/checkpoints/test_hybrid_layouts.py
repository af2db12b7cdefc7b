"""Hybrids as people have them, and the settings that are refused."""

import numpy as np
import pytest

from dtypesweep.checkpoints.load import load_master
from dtypesweep.spec.blocks import Mamba2
from tests.helpers import edit_json, edit_tensors
from tests.hybrids import HYBRIDS, save_hybrid


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3 needs"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "mscale": 2}}, "mscale"),
        ("llama", {"rope_parameters": {"factor": 2}}, "rope_parameters.factor"),
        ("llama", {"rope_parameters": {"rope_theta": 5}}, "disagree"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"embedding_multiplier": 12}, "embedding_multiplier"),
        ("llama", {"layer_types": ["sliding_attention"]}, "sliding_attention"),
        ("llama", {"num_attention_heads": None}, "add num_attention_heads"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads = 4"),
        ("llama", {"head_dim": 16}, "head_dim = 16"),
        ("llama", {"model_type": "zamba2"}, "zamba2"),
        ("jamba", {"sliding_window": 64}, "sliding_window"),
        ("jamba", {"num_experts_per_tok": None}, "add num_experts_per_tok"),
        ("jamba", {"num_experts_per_tok": 5}, "4 experts"),
        ("nemotron", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron-experts", {"n_group": 3}, "n_group = 3"),
        ("granite", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite", {"normalization_function": "layernorm"}, "normalization_function"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("falcon", {"ssm_multipliers": [1, 2]}, "ssm_multipliers"),
        ("falcon", {"mamba_rms_norm": True}, "mamba.norm.weight"),
        ("falcon-tied", {"mamba_rms_norm": False}, "mamba.norm.weight"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused(cli, tmp_path, name, changes, words):
    edit_json(save_hybrid(name, tmp_path) / "config.json", **changes)
    cli("--model", tmp_path, "--dry-run").assert_refused(words)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("granite", "model.layers.1.self_attn.k_proj.weight"),
        ("granite-experts", "model.layers.0.block_sparse_moe.router.layer.weight"),
        ("falcon", "model.layers.1.mamba.A_log"),
        ("nemotron-experts", "backbone.layers.1.mixer.experts.7.down_proj.weight"),
        ("nemotron-experts", "backbone.layers.1.mixer.gate.e_score_correction_bias"),
    ],
)
def test_a_lost_tensor_is_named(cli, tmp_path, name, lost):
    edit_tensors(save_hybrid(name, tmp_path), lambda tensors: tensors.pop(lost))
    cli("--model", tmp_path, "--dry-run").assert_refused(lost)


def test_a_norm_on_queries_is_refused(cli, tmp_path):
    extra = {"model.layers.0.self_attn.q_norm.weight": np.ones(24, np.float32)}
    edit_tensors(save_hybrid("llama", tmp_path), lambda tensors: tensors.update(extra))
    cli("--model", tmp_path, "--dry-run").assert_refused("q_norm")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        (
            "granite",
            {"num_local_experts": 8},
            "num_local_experts = 8, but the weights have 0 experts",
        ),
        ("granite", {"layer_types": ["mamba", "attention", "mamba"]}, "2 layers"),
        ("nemotron", {"hybrid_override_pattern": "M-*-"}, "3 layers"),
        ("llama", {"attention_bias": True}, "q_proj.bias"),
        ("falcon", {"projectors_bias": True}, "out_proj.bias"),
    ],
)
def test_what_is_stated_and_absent_is_refused(cli, tmp_path, name, changes, words):
    edit_json(save_hybrid(name, tmp_path) / "config.json", **changes)
    cli("--model", tmp_path, "--dry-run").assert_refused(words)


def test_keys_that_a_type_ignores_call_for_nothing(tmp_path):
    edit_json(
        save_hybrid("nemotron", tmp_path) / "config.json", n_routed_experts=8, attention_bias=True
    )
    assert load_master(tmp_path).warnings == ()


def as_mlx(tensors):
    """mlx-lm transposes convolutions, splits Granite's MLPs, and stacks experts."""
    for name in [*tensors]:
        if name.endswith("conv1d.weight"):
            tensors[name] = tensors[name].transpose(0, 2, 1).copy()
    is_dense = not any(".experts." in name for name in tensors)
    for name in [k for k in tensors if "input_linear" in k and (is_dense or ".experts." in k)]:
        mlp = name.removesuffix("input_linear.weight")
        theirs = mlp.replace("shared_mlp", "mlp")
        tensors[f"{theirs}gate_proj.weight"], tensors[f"{theirs}up_proj.weight"] = np.split(
            tensors.pop(name), 2
        )
        tensors[f"{theirs}down_proj.weight"] = tensors.pop(f"{mlp}output_linear.weight")
    for name in [k for k in tensors if ".experts.0." in k]:
        each = [name.replace(".experts.0.", f".experts.{number}.") for number in range(9)]
        theirs = name.replace("experts.0", "switch_mlp")
        if name.startswith("backbone"):
            theirs = theirs.replace("up_proj", "fc1").replace("down_proj", "fc2")
        tensors[theirs] = np.stack([tensors.pop(k) for k in each if k in tensors])


@pytest.mark.parametrize("name", ["falcon", "falcon-tied"])
def test_mlxs_falcon_has_its_multipliers_folded_in(tmp_path, name):
    original, config = load_master(save_hybrid(name, tmp_path / "a")), HYBRIDS[name][0]
    widths = original.architecture.blocks(Mamba2)[0].part_widths
    factors = {
        "embed_tokens": config["embedding_multiplier"],
        "lm_head": config["lm_head_multiplier"],
        **dict.fromkeys(("q_proj", "k_proj"), config["attention_in_multiplier"]),
        "o_proj": config["attention_out_multiplier"],
        "out_proj": config["ssm_out_multiplier"],
        **dict(zip(("gate_proj", "down_proj"), config["mlp_multipliers"], strict=True)),
        "in_proj": config["ssm_in_multiplier"]
        * np.repeat(config["ssm_multipliers"], widths)[:, None],
    }

    def convert(tensors):
        as_mlx(tensors)
        for key, values in tensors.items():
            values *= factors.get(key.split(".")[-2], 1)

    edit_tensors(save_hybrid(name, tmp_path / "b"), convert)
    converted = load_master(tmp_path / "b")
    assert converted.architecture == original.architecture
    for key, tensor in original.tensors.items():
        np.testing.assert_allclose(converted.tensors[key].read(), tensor.read(), rtol=1e-6)


def stack(tensors):
    for prefix in (f"model.layers.{layer}.block_sparse_moe." for layer in range(2)):
        for name in "input_linear.weight", "output_linear.weight":
            tensors[prefix + name] = np.stack(
                [tensors.pop(f"{prefix}experts.{e}.{name}") for e in range(5)]
            )


def rename(old, new):
    return lambda tensors: tensors.update(
        {k.replace(old, new, 1): tensors.pop(k) for k in [*tensors]}
    )


def add(name):
    return lambda tensors: tensors.update({name: np.ones(64, np.float32)})


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("granite-experts", stack),
        *((name, as_mlx) for name in ("granite", "granite-experts", "nemotron-experts", "jamba")),
        ("nemotron", rename("backbone.", "model.")),
        ("nemotron", add("mtp.layers.0.norm.weight")),
        ("llama", add("model.layers.0.self_attn.rotary_emb.inv_freq")),
        ("jamba", rename("", "module._orig_mod.")),
        ("granite", rename("model.", "")),
    ],
)
def test_other_layouts_are_the_same_model(tmp_path, name, change):
    identity = load_master(save_hybrid(name, tmp_path)).identity
    edit_tensors(tmp_path, change)
    master = load_master(tmp_path)
    assert (master.identity, master.warnings) == (identity, ())


def test_the_identity_is_frozen_and_holds_the_settings(tmp_path):
    def constant(tensors):
        tensors.update({name: np.full_like(values, 0.5) for name, values in tensors.items()})

    identities = []
    for name in "falcon", "nemotron-experts", "jamba":
        edit_tensors(save_hybrid(name, tmp_path), constant)
        identities.append(load_master(tmp_path).identity)
    assert identities == [
        "falcon_h1:c79356179e5d84ec",
        "nemotron_h:25ba6ad55f48d4b0",
        "jamba:3b797d84df0f4d31",
    ]
    edit_json(tmp_path / "config.json", num_experts_per_tok=1)
    assert load_master(tmp_path).identity not in identities
