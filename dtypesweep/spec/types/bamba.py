"""Bamba: Mamba-2, or attention with RoPE on part of each head; and then a gated MLP."""

from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Attention, Mamba2, Mlp
from dtypesweep.spec.config import Config, small_number
from dtypesweep.spec.model_type import ATTENTION_BIASES, MLP_BIASES, SCAN_BIASES, ModelType
from dtypesweep.spec.rope_config import with_rope


def _configure(model: Architecture, config: Config) -> Architecture:
    # transformers obeys partial_rotary_factor only within the RoPE settings.
    key = next((key for key in config.stated("partial_rotary_factor") if "." in key), None)
    return with_rope(model, config, config.value(key, small_number, 0.5) if key else 0.5)


TYPE = ModelType(
    name="bamba",
    sublayers={
        "input_layernorm": ({"mamba": Mamba2()}, {"self_attn": Attention()}),
        "pre_ff_layernorm": ({"feed_forward": Mlp()},),
    },
    configure=_configure,
    biases=SCAN_BIASES | ATTENTION_BIASES | MLP_BIASES,
)
