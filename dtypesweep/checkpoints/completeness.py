"""Whether a checkpoint holds all that its config calls for.

Weights that the config calls for and the files lack are an error. Weights beyond those are a
warning, because published configs hold stale sizes.
"""

from dtypesweep.checkpoints.dialects import CheckpointConfig
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Experts
from dtypesweep.spec.config import KEYS, Config, as_written
from dtypesweep.spec.tensors import kind_of


def _lacking(config: Config, claim: str, fact: str) -> InputError:
    cure = "fetch or save the checkpoint again, or if the weights are whole, correct the config"
    return config.error(f"{claim}, but the weights have {fact}: {cure}")


def _compare_counts(config: Config, counts: dict[str, object], found: int, what: str) -> None:
    """A config may state a count under several keys, of which only one is kept up to date."""
    wrong = {key: count for key, count in counts.items() if count != found}
    if wrong == counts and any(isinstance(n, int | float) and n > found for n in wrong.values()):
        raise _lacking(config, as_written(wrong), f"{found} {what}")
    if wrong:
        config.warn(f"{as_written(wrong)}, but the weights have {found} {what}, and they decide")


def _require_layers(model: Architecture, config: CheckpointConfig) -> None:
    listed = config.stated("layer_kinds", "hybrid_override_pattern")
    lengths = {f"the length of {k}": len(v) for k, v in listed.items() if isinstance(v, list | str)}
    _compare_counts(config, config.stated("layers") | lengths, model.depth, "layers")


def _require_experts(model: Architecture, config: CheckpointConfig) -> None:
    counts = [block.count for block in model.blocks(Experts)]
    if config.model_type.experts_everywhere and len(counts) < model.depth:
        counts.append(0)
    if counts:
        _compare_counts(config, config.stated("experts"), min(counts), "experts in a layer")


def _require_biases(model: Architecture, config: CheckpointConfig) -> None:
    for setting, kinds in config.model_type.biases.items():
        stated = as_written(config.stated(setting))
        is_usual = setting in config.model_type.biases_by_default
        is_wanted = all(config.stated(setting).values()) if stated else is_usual
        weights = (k for k in model.tensors if k.endswith(".weight") and kind_of(k) in kinds)
        for bias in (name.removesuffix("weight") + "bias" for name in weights):
            if is_wanted and bias not in model.tensors:
                claim = stated or f"it does not set {KEYS.get(setting, [setting])[0]} to false"
                raise _lacking(config, claim, f"no {bias!r}")
            if stated and not is_wanted and bias in model.tensors:
                config.warn(f"{stated}, but the weights have that bias, and they decide")


def require_complete(model: Architecture, config: CheckpointConfig) -> None:
    _require_layers(model, config)
    _require_experts(model, config)
    _require_biases(model, config)
