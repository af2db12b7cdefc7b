"""A model's dimensions, and the tensors that follow from them, named as transformers names them."""

import math
from dataclasses import dataclass

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "backbone.embeddings.weight"
FINAL_NORM = "backbone.norm_f.weight"
HEAD = "lm_head.weight"


def layer_prefix(index: int) -> str:
    return f"backbone.layers.{index}."


def is_swept(name: str) -> bool:
    return name in (EMBEDDING, HEAD) or name.endswith("_proj.weight")


def kind_of(name: str) -> str:
    """Gives the part of a name that is alike in every layer, such as `in_proj` or `A_log`."""
    words = name.split(".")
    return "embedding" if name == EMBEDDING else words[-2] if words[-1] == "weight" else words[-1]


def layer_of(name: str) -> int | None:
    return int(name.split(".")[2]) if name.startswith("backbone.layers.") else None


@dataclass(frozen=True)
class Architecture:
    family: str  # smoke, mamba, falcon_mamba or mamba2
    width: int
    inner: int
    layers: int = 1
    vocabulary: int = 0
    states: int = 16
    taps: int = 4
    rank: int = 0  # of Δ; not in Mamba-2
    heads: int = 0  # only in Mamba-2, as are groups
    groups: int = 1
    tied: bool = True
    bias: bool = False
    conv_bias: bool = True
    epsilon: float = 1e-5
    mixer_epsilon: float = 1e-6
    delta_limit: tuple[float, float] = (0.0, math.inf)
    norm_before_gate: bool = False

    @property
    def conv_channels(self) -> int:
        return self.inner + (2 * self.groups * self.states if self.family == "mamba2" else 0)

    @property
    def projected(self) -> int:
        """Counts the outputs of in_proj."""
        return self.inner + self.conv_channels + self.heads

    def layer_shapes(self) -> Shapes:
        mixer: Shapes = {
            "in_proj.weight": (self.projected, self.width),
            "conv1d.weight": (self.conv_channels, 1, self.taps),
        }
        if self.family == "mamba2":
            mixer |= dict.fromkeys(("dt_bias", "A_log", "D"), (self.heads,))
            mixer["norm.weight"] = (self.inner,)
        else:
            mixer["x_proj.weight"] = (self.rank + 2 * self.states, self.inner)
            mixer["dt_proj.weight"] = (self.inner, self.rank)
            mixer["A_log"] = (self.inner, self.states)
            mixer |= dict.fromkeys(("dt_proj.bias", "D"), (self.inner,))
        mixer["out_proj.weight"] = (self.width, self.inner)
        if self.conv_bias:
            mixer["conv1d.bias"] = (self.conv_channels,)
        if self.bias:
            mixer |= {"in_proj.bias": (self.projected,), "out_proj.bias": (self.width,)}
        return {"norm.weight": (self.width,)} | {f"mixer.{k}": v for k, v in mixer.items()}

    def shapes(self) -> Shapes:
        shapes: Shapes = {EMBEDDING: (self.vocabulary, self.width)}
        for index in range(self.layers):
            shapes |= {layer_prefix(index) + k: v for k, v in self.layer_shapes().items()}
        shapes[FINAL_NORM] = (self.width,)
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}
