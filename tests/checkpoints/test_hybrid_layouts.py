"""Hybrids as people have them, and the settings that are refused."""

import numpy as np
import pytest

from dtypesweep.checkpoints.load import load_master
from tests.helpers import edit_json, edit_tensors
from tests.hybrids import save_hybrid


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_scaling.rope_type"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.type"),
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


def test_experts_that_are_stated_and_absent_are_a_warning(tmp_path):
    edit_json(save_hybrid("granite", tmp_path) / "config.json", num_local_experts=8)
    (warning,) = load_master(tmp_path).warnings
    assert "num_local_experts = 8, but the weights have no experts" in warning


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
