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
    names: Names = field(default=Names("model", "embed_tokens", "final_layernorm"))
    epsilon: float = 1e-5
    # The share of a head that turns with the position. A config can change it, unless it is 1.
    rotary_share: float = 0.0
    # The config's keys that only some types obey, with their defaults. Other types refuse them.
    own_keys: dict[str, object] = field(default_factory=dict)
    # Each setting that turns biases on, and the kinds of matrix that then have one.
    biases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Whether a count of experts in the config puts experts in every layer.
    experts_everywhere: bool = False
    # What transformers takes where a config is silent: the head, and Mamba-2's groups and states.
    tied: bool = False
    groups_and_states: tuple[int, int] = (1, 256)


_SCAN_BIASES: dict[str, tuple[str, ...]] = {
    "bias": ("in_proj", "out_proj"),
    "conv_bias": ("conv1d",),
}
_ATTENTION_BIASES: dict[str, tuple[str, ...]] = {
    "attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj")
}
_MLP_BIASES: dict[str, tuple[str, ...]] = {"mlp_bias": ("gate_proj", "up_proj", "down_proj")}


def _only(block: Block, tied: bool) -> ModelType:
    sublayers = {"norm": ({"mixer": block},)}
    return ModelType(
        dict(sublayers), Names(), biases=_SCAN_BIASES, tied=tied, groups_and_states=(8, 128)
    )


_STACKED, _SQUARED = Mlp("stacked"), Mlp("squared_relu")
_FALCON_FACTORS = "embedding lm_head attention_in attention_out key ssm_in ssm_out"

MAMBA_ONLY = {
    "mamba": _only(Mamba(), tied=True),
    "falcon_mamba": _only(Mamba(selection_norm="plain"), tied=True),
    "mamba2": _only(Mamba2(), tied=False),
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
        Names("model", "embed_tokens", "norm"),
        epsilon=1e-6,
        rotary_share=1,
        own_keys={f"{name}_multiplier": 1 for name in ("embedding", "residual", "attention")}
        | {"logits_scaling": 1, "position_embedding_type": "nope"},
        biases=_SCAN_BIASES | _ATTENTION_BIASES,
        experts_everywhere=True,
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
        Names(),
        own_keys={
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
            "routed_scaling_factor": 1,
        },
        biases=_SCAN_BIASES | _MLP_BIASES,
        groups_and_states=(8, 128),
    ),
    "falcon_h1": ModelType(
        {
            "input_layernorm": ({"mamba": Mamba2(), "self_attn": Attention()},),
            "pre_ff_layernorm": ({"feed_forward": Mlp()},),
        },
        rotary_share=1,
        own_keys={f"{name}_multiplier": 1 for name in _FALCON_FACTORS.split()}
        | {"ssm_multipliers": [1] * 5, "mlp_multipliers": [1, 1]}
        | {"mamba_rms_norm": False, "mamba_norm_before_gate": True},
        biases=_SCAN_BIASES
        | _ATTENTION_BIASES
        | _MLP_BIASES
        | {"bias": ("in_proj",), "projectors_bias": ("out_proj",)},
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
        epsilon=1e-6,
        biases=_SCAN_BIASES,
    ),
    "bamba": ModelType(
        {
            "input_layernorm": ({"mamba": Mamba2()}, {"self_attn": Attention()}),
            "pre_ff_layernorm": ({"feed_forward": Mlp()},),
        },
        rotary_share=0.5,
        biases=_SCAN_BIASES | _ATTENTION_BIASES | _MLP_BIASES,
    ),
    "llama": ModelType(
        {
            "input_layernorm": ({"self_attn": Attention()},),
            "post_attention_layernorm": ({"mlp": Mlp()},),
        },
        Names("model", "embed_tokens", "norm"),
        epsilon=1e-6,
        rotary_share=1,
        biases=_ATTENTION_BIASES | _MLP_BIASES,
    ),
}
