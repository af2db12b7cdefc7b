"""Whether a checkpoint holds all that its config calls for.

Weights that the config calls for and the files lack are an error. Weights beyond those are a
warning, because published configs hold stale sizes.
"""

from dtypesweep.checkpoints.config import Config, as_written
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Experts
from dtypesweep.spec.tensors import kind_of


def _lacking(config: Config, claim: str, fact: str) -> InputError:
    return config.error(
        f"{claim}, but the weights have {fact}: fetch or save the checkpoint again, "
        "or if the weights are whole, correct the config"
    )


def _compare_counts(config: Config, counts: dict[str, object], held: int, what: str) -> None:
    """A config may state a count under several keys, of which only one is kept up to date."""
    wrong = {key: count for key, count in counts.items() if count != held}
    if wrong == counts and any(isinstance(n, int | float) and n > held for n in wrong.values()):
        raise _lacking(config, as_written(wrong), f"{held} {what}")
    if wrong:
        config.warn(f"{as_written(wrong)}, but the weights have {held} {what}, and they decide")


def _require_layers(model: Architecture, config: Config) -> None:
    listed = config.stated("layer_kinds") | config.stated("hybrid_override_pattern")
    lengths = {
        f"the length of {key}": len(each)
        for key, each in listed.items()
        if isinstance(each, list | str)
    }
    _compare_counts(config, config.stated("layers") | lengths, model.depth, "layers")


def _require_experts(model: Architecture, config: Config) -> None:
    counts = [block.count for block in model.blocks(Experts)]
    if config.model_type.experts_everywhere and len(counts) < model.depth:
        counts.append(0)
    if counts:
        _compare_counts(config, config.stated("experts"), min(counts), "experts in a layer")


def _require_biases(model: Architecture, config: Config) -> None:
    for setting, kinds in config.model_type.biases.items():
        stated = as_written(config.stated(setting))
        # Every library gives the convolution a bias, and nothing else, unless it is told otherwise.
        is_wanted = all(config.stated(setting).values()) if stated else setting == "conv_bias"
        weights = (
            name for name in model.tensors if name.endswith(".weight") and kind_of(name) in kinds
        )
        for bias in (name.removesuffix("weight") + "bias" for name in weights):
            if is_wanted and bias not in model.tensors:
                claim = stated or "it does not set use_conv_bias to false"
                raise _lacking(config, claim, f"no {bias!r}")
            if stated and not is_wanted and bias in model.tensors:
                config.warn(f"{stated}, but the weights have that bias, and they decide")


def require_complete(model: Architecture, config: Config) -> None:
    _require_layers(model, config)
    _require_experts(model, config)
    _require_biases(model, config)
