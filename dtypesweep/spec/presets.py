"""The architectures of published models. Their weights are drawn, not fetched."""

import math
from dataclasses import replace

from dtypesweep.spec.architecture import Architecture, Branch, Layer, Sublayer, uniform_layers
from dtypesweep.spec.blocks import Attention, Block, Mamba, Mamba2, Mlp
from dtypesweep.spec.model_types import MODEL_TYPES


def mamba(width: int, depth: int, vocabulary: int = 50280) -> Architecture:
    block = Mamba(2 * width, rank=math.ceil(width / 16))
    return Architecture("mamba", width, vocabulary, uniform_layers(block, depth))


def _falcon_mamba() -> Architecture:
    block = Mamba(8192, rank=256, selection_norm="plain")
    return Architecture("falcon_mamba", 4096, 65024, uniform_layers(block, 64), tied=False)


def _mamba2(width: int, depth: int, vocabulary: int = 50288, groups: int = 1) -> Architecture:
    block = Mamba2(2 * width, 128, heads=width // 32, groups=groups)
    return Architecture("mamba2", width, vocabulary, uniform_layers(block, depth))


def _hybrid(
    family: str, width: int, vocabulary: int, layers: list[list[list[Branch]]]
) -> Architecture:
    """Takes the branches of each sublayer of each layer."""
    kind = MODEL_TYPES[family]

    def layer(sublayers: list[list[Branch]]) -> Layer:
        return tuple(map(Sublayer, kind.sublayers, map(tuple, sublayers)))

    return Architecture(family, width, vocabulary, tuple(map(layer, layers)), names=kind.names)


def _granite_350m() -> Architecture:
    scan, attention, mlp = (
        Branch(name, block, output_factor=0.246)
        for name, block in (
            ("mamba", Mamba2(1536, 128, heads=48)),
            ("self_attn", Attention(12, 4, 64, scale=1 / 64)),
            ("shared_mlp", Mlp("stacked", 2048)),
        )
    )
    layers = [[[attention if i in (10, 13, 17, 27) else scan], [mlp]] for i in range(32)]
    model = _hybrid("granitemoehybrid", 768, 100352, layers)
    return replace(model, embedding_factor=12.0, logit_factor=1 / 3)


def _falcon_h1_500m() -> Architecture:
    factors = 8**-0.5, 0.25, 8**-0.5, 0.5, 8**-0.5
    scan = Branch("mamba", Mamba2(1536, 128, heads=24, norm=None, factors=factors), 1.25, 18**-0.5)
    attention = Branch("self_attn", Attention(8, 2, 64, 0.390625 / 8, 64, 1e11), 1.0, 0.9375)
    mlp = Branch("feed_forward", Mlp("gated", 2048, 1.28**-0.5), 1.0, 0.5859375)
    model = _hybrid("falcon_h1", 1024, 32784, [[[scan, attention], [mlp]]] * 36)
    return replace(model, tied=False, embedding_factor=32**0.5, logit_factor=0.0390625)


def _nemotron_4b() -> Architecture:
    blocks: dict[str, Block] = {
        "M": Mamba2(7680, 128, heads=96, groups=8),
        "*": Attention(40, 8, 128, scale=128**-0.5),
        "-": Mlp("squared_relu", 12544),
    }
    pattern = "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-"
    layers = [[[Branch("mixer", blocks[letter])]] for letter in pattern]
    return replace(_hybrid("nemotron_h", 3136, 131072, layers), tied=False)


PRESETS = {
    "mamba-130m": mamba(768, 24),
    "mamba-370m": mamba(1024, 48),
    "mamba-790m": mamba(1536, 48),
    "mamba-1.4b": mamba(2048, 48),
    "mamba-2.8b": mamba(2560, 64),
    "falcon-mamba-7b": _falcon_mamba(),
    "mamba2-130m": _mamba2(768, 24),
    "mamba2-2.7b": _mamba2(2560, 64),
    "mamba-codestral-7b": replace(_mamba2(4096, 64, 32768, groups=8), tied=False),
    "granite-4.0-h-350m": _granite_350m(),
    "falcon-h1-0.5b": _falcon_h1_500m(),
    "nemotron-3-nano-4b": _nemotron_4b(),
}
