"""How a model slows its rotary positions (RoPE), to reach a longer context."""

from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's rule, by how many turns a frequency makes within `context` tokens.

    With fewer than `slow_turns` it is divided by `factor`, with more than `fast_turns` it is kept,
    and between them it is a blend. A context of 0 divides them all, which is linear scaling.
    """

    factor: float = 1.0
    context: float = 0.0
    slow_turns: float = 1.0
    fast_turns: float = 4.0

    @property
    def is_linear(self) -> bool:
        return self.context == 0

    def multipliers(self, frequencies: Array) -> Array:
        turns = self.context * frequencies / (2 * np.pi)
        unscaled = np.clip((turns - self.slow_turns) / (self.fast_turns - self.slow_turns), 0, 1)
        blend: Array = unscaled + (1 - unscaled) / self.factor
        return blend


UNSCALED = RopeScaling()
