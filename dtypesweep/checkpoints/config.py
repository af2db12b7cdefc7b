"""What a checkpoint's config states, in any dialect or mixture of dialects.

The dialects are those of transformers, the original mamba_ssm (with its `ssm_cfg`),
flash-linear-attention, Mistral's params.json and MLX.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dtypesweep.errors import InputError
from dtypesweep.files import Json

Value = TypeVar("Value")

_MIXER = "ssm_cfg"
# Every key for each setting. A key counts at the top of the config, and within `ssm_cfg`.
_KEYS = {
    "family": ("model_type", "layer"),
    "classes": ("architectures",),
    "selection_norm": ("use_bcdt_rms",),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "groups": ("n_groups", "ngroups", "num_groups", "mamba_n_groups", "mamba_num_groups"),
    "states": ("state_size", "d_state", "ssm_state_size", "mamba_d_state"),
    "tied": ("tie_word_embeddings", "tie_embeddings"),
    "bias": ("use_bias", "bias", "mamba_proj_bias"),
    "conv_bias": ("use_conv_bias", "conv_bias", "mamba_conv_bias"),
    "epsilon": ("layer_norm_epsilon", "norm_eps", "norm_epsilon", "rms_norm_eps", "layer_norm_eps"),
    "mixer_epsilon": ("mixer_rms_eps",),
    "delta_limit": ("time_step_limit", "dt_limit"),
    "norm_before_gate": ("norm_before_gate",),
    "weights_file": ("transformers_weights",),
}
# Keys that change the maths, with the only values that are computed here.
_ONLY_VALUES: dict[str, tuple[object, ...]] = {
    "quantization_config": (),
    "quantization": (),
    "rms_norm": (True,),
    "rmsnorm": (True,),
    "D_has_hdim": (False,),
    "d_intermediate": (0,),
    "attn_layer_idx": ([],),
    "attn": ({},),
    "hidden_act": ("silu", "swish"),
    "activation": ("silu", "swish"),
}
_FAMILIES = {name: name for name in ("mamba", "falcon_mamba", "mamba2")}
_FAMILIES |= {"Mamba1": "mamba", "Mamba2": "mamba2"}
# Both libraries write `model_type`, so only their other keys tell their configs apart.
_FLA_KEYS = {"fuse_norm", "fuse_cross_entropy", "fuse_linear_cross_entropy", "use_l2warp"}
_FLA_KEYS |= {"norm_eps", "dt_limit", "rmsnorm", "D_has_hdim"}
_TRANSFORMERS_KEYS = {"layer_norm_epsilon", "time_step_limit"}


def positive_integer(value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError("must be a positive integer")
    return value


def small_number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError("must be a number from 0 to 1")
    return float(value)


def true_or_false(value: object) -> bool:
    if value not in (True, False):
        raise ValueError("must be true or false")
    return bool(value)


def rising_pair(value: object) -> tuple[float, float]:
    match value or [0, math.inf]:
        case [int() | float() as low, int() | float() as high] if 0 <= low <= min(high, 1e30):
            return float(low), float(high) if high < 1e30 else math.inf
    raise ValueError("must be two numbers, rising from 0 or more")


def as_written(stated: dict[str, object]) -> str:
    return " and ".join(f"{key} = {str(value)[:60]}" for key, value in stated.items())


def describes_a_model(content: Json) -> bool:
    return _MIXER in content or any(key in content for keys in _KEYS.values() for key in keys)


class Config:
    def __init__(self, content: Json, path: Path, warn: Callable[[str], None]) -> None:
        self._path, self._warn = path, warn
        mixer = content.get(_MIXER) or {}
        if not isinstance(mixer, dict):
            raise self.error(f"{_MIXER} must be an object")
        entries = content | {f"{_MIXER}.{key}": value for key, value in mixer.items()}
        self._entries = {key: value for key, value in entries.items() if value is not None}
        for key, name in self.stated("family").items():
            if str(name) not in _FAMILIES:
                raise self.error(f"{key} {str(name)[:60]!r} is not mamba, falcon_mamba or mamba2")
        for name, allowed in _ONLY_VALUES.items():
            for key, value in self._under(name).items():
                if value not in allowed:
                    raise self.error(f"{as_written({key: value})} is not supported")

    def error(self, complaint: str) -> InputError:
        return InputError(f"{self._path}: {complaint}")

    def warn(self, remark: str) -> None:
        self._warn(f"{self._path}: {remark}")

    def _under(self, *names: str) -> dict[str, object]:
        keys = (key for name in names for key in (name, f"{_MIXER}.{name}"))
        return {key: self._entries[key] for key in keys if key in self._entries}

    def stated(self, setting: str) -> dict[str, object]:
        """Gives every key that gives this setting, with its value as written."""
        return self._under(*_KEYS[setting])

    def value(self, setting: str, parse: Callable[[object], Value], default: Value) -> Value:
        """Gives the one value on which all of a setting's keys agree."""
        values = set()
        for key, written in self.stated(setting).items():
            try:
                values.add(parse(written))
            except ValueError as error:
                raise self.error(f"{key} {error}, not {repr(written)[:60]}") from error
        if len(values) > 1:
            raise self.error(f"{as_written(self.stated(setting))} disagree: keep the right one")
        return values.pop() if values else default

    def families(self) -> dict[str, str]:
        """Gives the family that each key names."""
        return {key: _FAMILIES[str(name)] for key, name in self.stated("family").items()}

    def norm_before_gate(self) -> bool:
        """transformers once wrote this key, as true, and has always ignored it. Others obey it."""
        keys = self._entries.keys()
        if "model_type" in keys and not keys & _FLA_KEYS:
            return self._entries.get(f"{_MIXER}.norm_before_gate") is True
        obeyed = self.value("norm_before_gate", true_or_false, False)
        if obeyed and keys & _FLA_KEYS and keys & _TRANSFORMERS_KEYS:
            self.warn(
                "it mixes the keys of transformers and flash-linear-attention. norm_before_gate "
                "is obeyed, as the latter does; remove it if transformers trained this model"
            )
        return obeyed
