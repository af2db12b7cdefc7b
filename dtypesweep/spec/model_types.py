"""Every model type, one row each, under the `model_type` of its config."""

from dataclasses import dataclass, field

from dtypesweep.spec.architecture import Names
from dtypesweep.spec.blocks import Attention, Block, Experts, Mamba, Mamba2, Mlp, Routing

# The branches of a sublayer, by name. Blocks have no sizes yet: a checkpoint's tensors give those.
Branches = dict[str, Block]


@dataclass(frozen=True)
class ModelType:
    # For each sublayer, by the name of its norm, the branches that it may have.
    sublayers: dict[str, tuple[Branches, ...]]
    # The architecture as which llama.cpp runs it.
    gguf: str
    names: Names = field(default=Names("model", "embed_tokens", "final_layernorm"))
    epsilon: float = 1e-5
    # The share of a head that turns with the position.
    rotary_share: float = 0.0
    # The config's keys that only some types obey, with their defaults. Other types refuse them.
    own_keys: dict[str, object] = field(default_factory=dict)


def _only(block: Block, gguf: str) -> ModelType:
    return ModelType({"norm": ({"mixer": block},)}, gguf, Names())


_STACKED, _SQUARED = Mlp("stacked"), Mlp("squared_relu")
_FALCON_FACTORS = "embedding lm_head attention_in attention_out key ssm_in ssm_out"

MAMBA_ONLY = {
    "mamba": _only(Mamba(), "mamba"),
    "falcon_mamba": _only(Mamba(selection_norm="plain"), "mamba"),
    "mamba2": _only(Mamba2(), "mamba2"),
}
MODEL_TYPES = MAMBA_ONLY | {
    "granitemoehybrid": ModelType(
        {
            "input_layernorm": ({"mamba": Mamba2()}, {"self_attn": Attention()}),
            "post_attention_layernorm": (
                {"shared_mlp": _STACKED},
                {
                    "block_sparse_moe": Experts(_STACKED, Routing(), "router.layer"),
                    "shared_mlp": _STACKED,
                },
            ),
        },
        "granitehybrid",
        Names("model", "embed_tokens", "norm"),
        epsilon=1e-6,
        rotary_share=1,
        own_keys={f"{name}_multiplier": 1 for name in ("embedding", "residual", "attention")}
        | {"logits_scaling": 1, "position_embedding_type": "nope"},
    ),
    "nemotron_h": ModelType(
        {
            "norm": (
                {"mixer": Mamba2()},
                {"mixer": Attention()},
                {"mixer": _SQUARED},
                {
                    "mixer": Experts(_SQUARED, Routing("sigmoid"), "gate"),
                    "mixer.shared_experts": _SQUARED,
                },
            )
        },
        "nemotron_h",
        Names(),
        own_keys={
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 1,
        },
    ),
    "falcon_h1": ModelType(
        {
            "input_layernorm": ({"mamba": Mamba2(), "self_attn": Attention()},),
            "pre_ff_layernorm": ({"feed_forward": Mlp()},),
        },
        "falcon-h1",
        rotary_share=1,
        own_keys={f"{name}_multiplier": 1 for name in _FALCON_FACTORS.split()}
        | {"ssm_multipliers": [1] * 5, "mlp_multipliers": [1, 1]}
        | {"mamba_rms_norm": False, "mamba_norm_before_gate": True},
    ),
    "jamba": ModelType(
        {
            "input_layernorm": (
                {"mamba": Mamba(selection_norm="weighted")},
                {"self_attn": Attention()},
            ),
            "pre_ff_layernorm": (
                {"feed_forward": Mlp()},
                {"feed_forward": Experts(Mlp(), Routing(normalised=False), "router")},
            ),
        },
        "jamba",
        epsilon=1e-6,
    ),
    "bamba": ModelType(
        {
            "input_layernorm": ({"mamba": Mamba2()}, {"self_attn": Attention()}),
            "pre_ff_layernorm": ({"feed_forward": Mlp()},),
        },
        "granitehybrid",
        rotary_share=0.5,
    ),
    "llama": ModelType(
        {
            "input_layernorm": ({"self_attn": Attention()},),
            "post_attention_layernorm": ({"mlp": Mlp()},),
        },
        "llama",
        Names("model", "embed_tokens", "norm"),
        epsilon=1e-6,
        rotary_share=1,
    ),
}
