"""A checkpoint's architecture. Shapes decide; the config gives only what they cannot show."""

import math
import re
from typing import Any

from dtypesweep.errors import InputError
from dtypesweep.weights.architecture import EMBEDDING, HEAD, Architecture, layer_prefix
from dtypesweep.weights.repository import Shapes

FAMILIES = ("mamba", "falcon_mamba", "mamba2")
_ORIGINAL_LAYERS = {"Mamba1": "mamba", "Mamba2": "mamba2"}
_LAYER = r"backbone\.layers\.(\d+)\."
_LIMITS = {"states": 512, "taps": 32, "width": 1 << 16, "inner": 1 << 18, "vocabulary": 1 << 24}
# Settings that change the maths, with the only values that are computed here.
_REQUIRED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (None,),
    "rms_norm": (True,),
    "d_intermediate": (0, None),
    "attn_layer_idx": ([], None),
    "hidden_act": ("silu", "swish"),
}
_REQUIRED_OF_MIXER = {"rmsnorm": (True,), "norm_before_gate": (False,), "D_has_hdim": (False,)}


class Config:
    def __init__(self, settings: dict[str, Any], path: object) -> None:
        self._path, self._original = path, "model_type" not in settings
        mixer = settings.get("ssm_cfg") or {} if self._original else {}
        if not isinstance(mixer, dict):
            raise self._error("ssm_cfg must be an object")
        self._settings = settings | mixer
        self.family = self._family(settings, mixer)
        for given, required in (settings, _REQUIRED), (mixer, _REQUIRED_OF_MIXER):
            for key, allowed in required.items():
                if key in given and given[key] not in allowed:
                    raise self._error(f"{key} = {str(given[key])[:60]} is not supported")

    def _error(self, complaint: str) -> InputError:
        return InputError(f"{self._path}: {complaint}")

    def _family(self, settings: dict[str, Any], mixer: dict[str, Any]) -> str:
        if self._original:
            layer = str(mixer.get("layer", "Mamba1"))
            if layer not in _ORIGINAL_LAYERS:
                raise self._error(f"ssm_cfg.layer {layer!r} is not supported")
            return _ORIGINAL_LAYERS[layer]
        family = str(settings["model_type"])
        if family not in FAMILIES:
            raise self._error(f"model_type {family!r} is not one of {', '.join(FAMILIES)}")
        return family

    @property
    def says_tied(self) -> bool:
        return bool(self._settings.get("tie_word_embeddings", self._settings.get("tie_embeddings")))

    def _epsilon(self, key: str, default: float) -> float:
        value = self._settings.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise self._error(f"{key} must be a number from 0 to 1, not {value!r}")
        return float(value)

    def _groups(self) -> int:
        key, default = ("ngroups", 1) if self._original else ("n_groups", 8)
        value = self._settings.get(key, default)
        if type(value) is not int or value < 1:
            raise self._error(f"{key} must be a positive integer, not {value!r}")
        return value

    def _delta_limit(self) -> tuple[float, float]:
        key = "dt_limit" if self._original else "time_step_limit"
        match self._settings.get(key) or [0, math.inf]:
            case [int() | float() as low, int() | float() as high] if 0 <= low <= min(high, 1e30):
                return float(low), float(high) if high < 1e30 else math.inf
        raise self._error(f"{key} must be two numbers, rising from 0 or more")

    def architecture(self, shapes: Shapes, source: object) -> Architecture:
        mixer = f"{layer_prefix(0)}mixer."

        def size(name: str, axis: int, dimensions: int) -> int:
            if name not in shapes:
                raise InputError(f"{source} has no tensor {name!r}, which {self.family} needs")
            if len(shapes[name]) != dimensions:
                raise InputError(f"{source}: {name!r} has the wrong shape, {list(shapes[name])}")
            return shapes[name][axis]

        inner = size(f"{mixer}out_proj.weight", 1, 2)
        sizes: dict[str, Any]
        if self.family == "mamba2":
            heads, groups = size(f"{mixer}A_log", 0, 1), self._groups()
            states, left = divmod(size(f"{mixer}conv1d.weight", 0, 3) - inner, 2 * groups)
            if left or states < 1 or heads % groups or inner % heads:
                raise self._error(f"{groups} groups do not fit the tensors ({heads} heads)")
            sizes = {"heads": heads, "groups": groups, "delta_limit": self._delta_limit()}
        else:
            states = size(f"{mixer}A_log", 1, 2)
            sizes = {"rank": size(f"{mixer}dt_proj.weight", 1, 2)}
        layers = {found[1] for name in shapes if (found := re.match(_LAYER, name))}
        found_architecture = Architecture(
            self.family,
            width=size(EMBEDDING, 1, 2),
            inner=inner,
            layers=len(layers),
            vocabulary=size(EMBEDDING, 0, 2),
            states=states,
            taps=size(f"{mixer}conv1d.weight", 2, 3),
            tied=HEAD not in shapes,
            bias=f"{mixer}in_proj.bias" in shapes,
            conv_bias=f"{mixer}conv1d.bias" in shapes,
            epsilon=self._epsilon("layer_norm_epsilon", 1e-5),
            mixer_epsilon=self._epsilon("mixer_rms_eps", 1e-6),
            **sizes,
        )
        _check(found_architecture, shapes, source)
        return found_architecture


def _check(architecture: Architecture, shapes: Shapes, source: object) -> None:
    for name, limit in _LIMITS.items():
        if (size := getattr(architecture, name)) > limit:
            raise InputError(f"{source}: {name} is {size}, and the limit is {limit}")
    expected = architecture.shapes()
    for name, shape in expected.items():
        if name not in shapes:
            raise InputError(f"{source} has no tensor {name!r}")
        if shapes[name] != shape:
            raise InputError(f"{source}: {name!r} is {list(shapes[name])}, not {list(shape)}")
    if unknown := sorted(shapes.keys() - expected.keys()):
        raise InputError(f"{source}: {unknown[0]!r} is no part of a {architecture.family} model")
