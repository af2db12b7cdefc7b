"""A model's tokenizer as one record, which scoring, calibration and the written file all use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.files import Json


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokenizer:
    path: Path
    # Every file that was read for it.
    files: tuple[Path, ...]
    # tokenizer.json, whose `added_tokens` are those of every file, under the ids that they get.
    definition: Json
    # Every token's id, added ones included.
    ids: dict[str, int]
    # Tokens by their roles, such as `bos_token`, which chat templates use.
    named_tokens: dict[str, str]
    # What the tokenizer puts before every text: usually BOS, or nothing.
    prefix: tuple[int, ...]
    bos: int | None
    # The tokens at which generation stops, the tokenizer's own first.
    ends: tuple[int, ...]
    # By name. The usual one is `default`.
    chat_templates: dict[str, str]
    # What generation_config.json recommends, such as `temperature`.
    sampling: dict[str, float]
    # Whether decoding drops the space before punctuation.
    cleans_spaces: bool
    # Gives a text's ids, with no prefix.
    encode: Callable[[str], list[int]]

    @cached_property
    def tokens(self) -> dict[int, str]:
        return {number: token for token, number in self.ids.items()}

    def missing_ids(self, vocabulary: int) -> Array:
        """Gives the rows of a model's embedding for which there is no token."""
        return np.setdiff1d(np.arange(vocabulary), np.fromiter(self.tokens, np.int64))
