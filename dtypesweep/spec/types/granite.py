"""Granite 4: Mamba-2 or attention; and then an MLP, perhaps with experts beside it."""

from dataclasses import replace

from dtypesweep.spec.architecture import Architecture, Branch, Names
from dtypesweep.spec.blocks import Attention, Experts, Mamba2, Mlp, Routing
from dtypesweep.spec.config import Config
from dtypesweep.spec.model_type import ATTENTION_BIASES, SCAN_BIASES, ModelType
from dtypesweep.spec.rope_config import with_rope


def _configure(model: Architecture, config: Config) -> Architecture:
    scale, residual = map(config.multiplier, ("attention_multiplier", "residual_multiplier"))
    if config.value("position_embedding_type", str, "nope") == "rope":
        model = with_rope(model, config)
    model = model.with_blocks(Attention, lambda block: replace(block, scale=scale))
    return replace(
        model.with_branches(lambda branch: replace(branch, output_factor=residual)),
        embedding_factor=config.multiplier("embedding_multiplier"),
        logit_factor=1 / config.multiplier("logits_scaling"),
    )


_MLP = Mlp(form="stacked")
_EXPERTS = Experts(expert=_MLP, routing=Routing(), router="router.layer")
TYPE = ModelType(
    name="granitemoehybrid",
    sublayers={
        "input_layernorm": ({"mamba": Mamba2()}, {"self_attn": Attention()}),
        "post_attention_layernorm": (
            {"shared_mlp": _MLP},
            {"block_sparse_moe": _EXPERTS, "shared_mlp": _MLP},
        ),
    },
    names=Names("model", "embed_tokens", "norm"),
    experts_everywhere=True,
    configure=_configure,
    multipliers={f"{name}_multiplier": 1 for name in ("embedding", "residual", "attention")}
    | {"logits_scaling": 1},
    biases=SCAN_BIASES | ATTENTION_BIASES,
    epsilon=1e-6,
    stacks={
        "block_sparse_moe.input_linear.weight": ("input_linear",),
        "block_sparse_moe.output_linear.weight": ("output_linear",),
        "block_sparse_moe.experts.gate_up_proj": ("input_linear",),
        "block_sparse_moe.experts.down_proj": ("output_linear",),
        # MLX's.
        "block_sparse_moe.switch_mlp.gate_proj.weight": ("gate_proj",),
        "block_sparse_moe.switch_mlp.up_proj.weight": ("up_proj",),
        "block_sparse_moe.switch_mlp.down_proj.weight": ("down_proj",),
    },
    renames={
        r"moe\.router\.weight": "moe.router.layer.weight",
        r"\.mlp(?=\.\w+_proj\.weight)": ".shared_mlp",
        r"(shared_mlp|experts\.\d+)\.down_proj(?=\.weight)": r"\1.output_linear",
    },
    halves={"input_linear.weight": ("gate_proj.weight", "up_proj.weight")},
)


def _granite_350m() -> Architecture:
    scan, attention, mlp = (
        Branch(name, block, output_factor=0.246)
        for name, block in (
            ("mamba", Mamba2(inner=1536, states=128, heads=48)),
            ("self_attn", Attention(heads=12, kv_heads=4, head_width=64, scale=1 / 64)),
            ("shared_mlp", replace(_MLP, hidden=2048)),
        )
    )
    layers = ([[attention if i in (10, 13, 17, 27) else scan], [mlp]] for i in range(32))
    model = TYPE.model(layers, width=768, vocabulary=100352)
    return replace(model, embedding_factor=12.0, logit_factor=1 / 3)


def _granite_tiny() -> Architecture:
    experts = replace(
        _EXPERTS, expert=replace(_MLP, hidden=512), routing=Routing(chosen=6), count=64
    )
    scan, attention, *mlps = (
        Branch(name, block, output_factor=0.22)
        for name, block in (
            ("mamba", Mamba2(inner=3072, states=128, heads=48)),
            ("self_attn", Attention(heads=12, kv_heads=4, head_width=128, scale=1 / 128)),
            ("block_sparse_moe", experts),
            ("shared_mlp", replace(_MLP, hidden=1024)),
        )
    )
    layers = ([[attention if i % 10 == 5 else scan], mlps] for i in range(40))
    model = TYPE.model(layers, width=1536, vocabulary=100352)
    return replace(model, embedding_factor=12.0, logit_factor=1 / 6)


PRESETS = {"granite-4.0-h-350m": _granite_350m(), "granite-4.0-h-tiny": _granite_tiny()}
