"""Falcon-H1: Mamba-2 and attention side by side, and then a gated MLP, all with multipliers."""

from dataclasses import replace

from dtypesweep.spec.architecture import Architecture, Branch
from dtypesweep.spec.blocks import Attention, Mamba2, Mlp
from dtypesweep.spec.config import Config, true_or_false
from dtypesweep.spec.folding import Factors, weight_factors
from dtypesweep.spec.model_type import ATTENTION_BIASES, MLP_BIASES, SCAN_BIASES, ModelType
from dtypesweep.spec.rope_config import with_rope


def _configured(branch: Branch, config: Config) -> Branch:
    match block := branch.block:
        case Mamba2():
            block, key = replace(block, factors=config.multipliers("ssm_multipliers", 5)), "ssm"
            if config.value("mamba_rms_norm", true_or_false, False):
                before = config.value("mamba_norm_before_gate", true_or_false, True)
                block = replace(block, norm="before_gate" if before else "after_gate")
            else:
                block = replace(block, norm=None)
        case Attention():
            scale = block.scale * config.multiplier("key_multiplier")
            block, key = replace(block, scale=scale), "attention"
        case Mlp():
            gate, down = config.multipliers("mlp_multipliers", 2)
            return replace(branch, block=replace(block, gate_factor=gate), output_factor=down)
    factors = (config.multiplier(f"{key}_{side}_multiplier") for side in ("in", "out"))
    return Branch(branch.name, block, *factors)


def _configure(model: Architecture, config: Config) -> Architecture:
    return replace(
        with_rope(model, config).with_branches(lambda branch: _configured(branch, config)),
        embedding_factor=config.multiplier("embedding_multiplier"),
        logit_factor=config.multiplier("lm_head_multiplier"),
    )


def _mlx_factors(model: Architecture) -> Factors:
    """MLX folds most multipliers into the weights, and leaves them in the config too."""
    model = model.with_blocks(Attention, lambda block: replace(block, scale=block.head_width**-0.5))
    untouched = "v_proj.weight", ".bias", model.final_norm
    return {k: factor for k, factor in weight_factors(model).items() if not k.endswith(untouched)}


_MULTIPLIED = "embedding lm_head attention_in attention_out key ssm_in ssm_out"
_SCAN_BIASES = SCAN_BIASES | {"bias": ("in_proj",), "projectors_bias": ("out_proj",)}
TYPE = ModelType(
    name="falcon_h1",
    sublayers={
        "input_layernorm": ({"mamba": Mamba2(), "self_attn": Attention()},),
        "pre_ff_layernorm": ({"feed_forward": Mlp()},),
    },
    configure=_configure,
    multipliers={f"{name}_multiplier": 1 for name in _MULTIPLIED.split()}
    | {"ssm_multipliers": [1] * 5, "mlp_multipliers": [1, 1]},
    biases=_SCAN_BIASES | ATTENTION_BIASES | MLP_BIASES,
    mlx_factors=_mlx_factors,
)


def _falcon_h1_500m() -> Architecture:
    factors = 8**-0.5, 0.25, 8**-0.5, 0.5, 8**-0.5
    scan = Mamba2(inner=1536, states=128, heads=24, norm=None, factors=factors)
    heads = Attention(heads=8, kv_heads=2, head_width=64, scale=0.390625 / 8, rotated=64, base=1e11)
    mixers = [
        Branch("mamba", scan, input_factor=1.25, output_factor=18**-0.5),
        Branch("self_attn", heads, output_factor=0.9375),
    ]
    mlp = Branch("feed_forward", Mlp(hidden=2048, gate_factor=1.28**-0.5), output_factor=0.5859375)
    model = TYPE.model([[mixers, [mlp]]] * 36, width=1024, vocabulary=32784, tied=False)
    return replace(model, embedding_factor=32**0.5, logit_factor=0.0390625)


PRESETS = {"falcon-h1-0.5b": _falcon_h1_500m()}
