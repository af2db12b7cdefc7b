"""Small random checkpoints of each model type, written without transformers."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

from dtypesweep.spec.architecture import Architecture, Branch, Sublayer
from dtypesweep.spec.blocks import Attention, Experts, GatedDelta, Mamba, Mamba2, Mlp, Routing
from dtypesweep.spec.types import MODEL_TYPES
from tests.helpers import MAMBA, edit_tensors

WIDTH = 64
SCAN, ATTENTION = (
    Mamba2(inner=128, states=16, heads=8, groups=2),
    Attention(heads=4, kv_heads=2, head_width=16),
)
STACKED, SQUARED, GATED = (
    Mlp(form="stacked", hidden=96),
    Mlp(form="squared_relu", hidden=96),
    Mlp(form="gated", hidden=96),
)
SHARED_KEYS = {"num_attention_heads": 4, "mamba_n_groups": 2, "rope_theta": 300}
GRANITE = {"model_type": "granitemoehybrid", "embedding_multiplier": 3, "logits_scaling": 0.8}
GRANITE |= {"residual_multiplier": 0.6, "attention_multiplier": 0.4, "tie_word_embeddings": True}
FALCON = {"model_type": "falcon_h1", "mlp_multipliers": [0.7, 0.6], "key_multiplier": 1.4}
FALCON |= {"ssm_multipliers": [0.9, 0.8, 1.2, 1.3, 0.5], "ssm_in_multiplier": 1.25}
FALCON |= {"embedding_multiplier": 2.5, "lm_head_multiplier": 0.8, "ssm_out_multiplier": 0.35}
FALCON |= {"attention_in_multiplier": 1.4, "attention_out_multiplier": 0.75}
ROUTED = {"num_experts_per_tok": 3, "routed_scaling_factor": 2.5, "n_group": 4, "topk_group": 2}


def granite(feed_forward):
    return [[{"mamba": SCAN}, feed_forward], [{"self_attn": ATTENTION}, feed_forward]]


def nemotron(feed_forward):
    return [
        [{"mixer": Mamba2(inner=96, states=16, heads=6, groups=2)}],
        [feed_forward],
        [{"mixer": ATTENTION}],
    ]


def falcon(scan):
    return [[{"mamba": scan, "self_attn": ATTENTION}, {"feed_forward": GATED}]] * 2


def nemotron_experts(latent):
    experts = Experts(
        expert=Mlp(form="squared_relu", hidden=32),
        routing=Routing(scoring="sigmoid"),
        router="gate",
        count=8,
        latent=latent,
    )
    return nemotron({"mixer": experts, "mixer.shared_experts": SQUARED})


def qwen(feed_forward, fused=False):
    delta = GatedDelta(inner=96, states=16, heads=6, groups=2, fused=fused)
    attention = replace(ATTENTION, head_norms=True, gated=True)
    return [[{"linear_attn": delta}, feed_forward], [{"self_attn": attention}, feed_forward]]


_QWEN_EXPERTS = {
    "mlp": Experts(expert=Mlp(hidden=32), routing=Routing(), router="gate", count=5),
    "mlp.shared_expert": Mlp(hidden=96, output_gate=True),
}
# A name, to a config and the blocks of each sublayer of each layer. Only their sizes count.
HYBRIDS = {
    "granite": (GRANITE, granite({"shared_mlp": STACKED})),
    "granite-no-scan": (
        GRANITE | {"position_embedding_type": "rope"},
        granite({"shared_mlp": STACKED})[1:],
    ),
    "granite-experts": (
        GRANITE | {"position_embedding_type": "rope", "num_experts_per_tok": 2},
        granite(
            {
                "block_sparse_moe": Experts(
                    expert=Mlp(form="stacked", hidden=32),
                    routing=Routing(),
                    router="router.layer",
                    count=5,
                ),
                "shared_mlp": STACKED,
            }
        ),
    ),
    "nemotron": ({"model_type": "nemotron_h"}, nemotron({"mixer": SQUARED})),
    "nemotron-experts": ({"model_type": "nemotron_h"} | ROUTED, nemotron_experts(0)),
    "nemotron-latent": (
        {"model_type": "nemotron_h", "num_experts_per_tok": 2, "norm_topk_prob": False},
        nemotron_experts(32),
    ),
    "falcon": (FALCON, falcon(Mamba2(inner=96, states=16, heads=6, groups=2, norm=None))),
    "falcon-tied": (
        FALCON
        | {"tie_word_embeddings": True, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
        falcon(SCAN),
    ),
    "jamba": (
        {"model_type": "jamba", "num_experts_per_tok": 2},
        [
            [
                {"mamba": Mamba(inner=128, rank=4, selection_norm="weighted")},
                {"feed_forward": GATED},
            ],
            [
                {"self_attn": ATTENTION},
                {
                    "feed_forward": Experts(
                        expert=GATED, routing=Routing(), router="router", count=4
                    )
                },
            ],
        ],
    ),
    "bamba": ({"model_type": "bamba"}, granite({"feed_forward": GATED})),
    "qwen": ({"model_type": "qwen3_5"}, qwen({"mlp": GATED})),
    "qwen-experts": (
        {"model_type": "qwen3_5_moe", "num_experts_per_tok": 2},
        qwen(_QWEN_EXPERTS),
    ),
    "qwen-next": (
        {"model_type": "qwen3_next", "num_experts_per_tok": 2},
        qwen(_QWEN_EXPERTS, fused=True),
    ),
    "llama": (
        {"model_type": "llama"},
        [[{"self_attn": Attention(heads=4, kv_heads=2, head_width=24)}, {"mlp": GATED}]] * 2,
    ),
    "llama-biased": (
        {"model_type": "llama"},
        [
            [
                {
                    "self_attn": Attention(
                        heads=4,
                        kv_heads=2,
                        head_width=16,
                        biased=("q_proj", "k_proj", "v_proj", "o_proj"),
                    )
                },
                {"mlp": Mlp(form="gated", hidden=96, biased=("gate_proj", "up_proj", "down_proj"))},
            ]
        ],
    ),
}


def save_hybrid(name, folder):
    return save_random(*HYBRIDS[name], folder)


def save_random(config, layers, folder, width=WIDTH, vocabulary=512):
    """Its blocks all matter to its logits, and it has the tokenizer of the example."""
    kind, random = MODEL_TYPES[config["model_type"]], np.random.default_rng(0)

    def layer(sublayers):
        branches = (tuple(Branch(*each) for each in blocks.items()) for blocks in sublayers)
        return tuple(map(Sublayer, kind.sublayers, branches))

    def values(spec):
        drawn = random.standard_normal(spec.shape, np.float32)
        if spec.role in ("norm", "skip"):
            return 1 + drawn / 4
        return drawn * np.float32(spec.shape[-1] ** -0.5 if len(spec.shape) > 1 else 0.3)

    tied = config.get("tie_word_embeddings", False)
    model = Architecture("", width, vocabulary, tuple(map(layer, layers)), tied, names=kind.names)
    folder.mkdir(exist_ok=True)
    save_file({k: values(spec) for k, spec in model.tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SHARED_KEYS | config))
    shutil.copy(MAMBA / "tokenizer.json", folder)
    return folder


# What a published draft layer has besides copies of the model's own layers.
_QWEN_DRAFT = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
_NEMOTRON_DRAFT = "layers.0.eh_proj", "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"


def add_draft(folder, layers, width=WIDTH):
    """Its layers have the shapes of these of the model's, and are named as published ones are."""
    random = np.random.default_rng(1)

    def add(tensors):
        projection, *norms = _NEMOTRON_DRAFT if layers[1:] else _QWEN_DRAFT
        shapes = {f"{projection}.weight": (width, 2 * width)}
        shapes |= {f"{name}.weight": (width,) for name in norms}
        for place, layer in enumerate(layers):
            for name, tensor in tensors.items():
                if found := re.search(rf"\.layers\.{layer}\.(.*)", name):
                    shapes[f"layers.{place}.{found[1]}"] = tensor.shape
        for name, shape in shapes.items():
            tensors[f"mtp.{name}"] = random.standard_normal(shape, np.float32) / 8

    edit_tensors(folder, add)
    return folder
