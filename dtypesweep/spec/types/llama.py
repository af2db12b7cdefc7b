"""Llama: attention with RoPE, and then a gated MLP."""

from dtypesweep.spec.architecture import Names
from dtypesweep.spec.blocks import Attention, Mlp
from dtypesweep.spec.model_type import ATTENTION_BIASES, MLP_BIASES, ModelType
from dtypesweep.spec.rope_config import with_rope

TYPE = ModelType(
    name="llama",
    sublayers={
        "input_layernorm": ({"self_attn": Attention()},),
        "post_attention_layernorm": ({"mlp": Mlp()},),
    },
    names=Names("model", "embed_tokens", "norm"),
    configure=with_rope,
    biases=ATTENTION_BIASES | MLP_BIASES,
    epsilon=1e-6,
)
