"""Jamba: Mamba, or attention without positions; and then a gated MLP, or experts."""

from dtypesweep.spec.blocks import Attention, Experts, Mamba, Mlp, Routing
from dtypesweep.spec.model_type import SCAN_BIASES, ModelType

_EXPERTS = Experts(expert=Mlp(), routing=Routing(normalised=False), router="router")
TYPE = ModelType(
    name="jamba",
    sublayers={
        "input_layernorm": (
            {"mamba": Mamba(selection_norm="weighted")},
            {"self_attn": Attention()},
        ),
        "pre_ff_layernorm": ({"feed_forward": Mlp()}, {"feed_forward": _EXPERTS}),
    },
    biases=SCAN_BIASES,
    epsilon=1e-6,
    stacks={
        "feed_forward.experts.gate_up_proj": ("gate_proj", "up_proj"),
        "feed_forward.experts.down_proj": ("down_proj",),
        # MLX's.
        "feed_forward.switch_mlp.gate_proj.weight": ("gate_proj",),
        "feed_forward.switch_mlp.up_proj.weight": ("up_proj",),
        "feed_forward.switch_mlp.down_proj.weight": ("down_proj",),
    },
)
