"""A text to score, as windows of token ids."""

import os
import sys
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError
from dtypesweep.files import decoded, read_bytes
from dtypesweep.inputs.records import Chat, passages_of

STANDARD_INPUT = "-"
_LARGEST_TEXT_BYTES = 64 << 20
# No tokenizer averages this many characters a token, so what lies beyond cannot be scored.
_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True)
class Text:
    """A plain text is one passage, and a data set has one for each record."""

    name: str
    passages: list[str | Chat]


def read_text(path: str | os.PathLike[str]) -> Text:
    piped = path == STANDARD_INPUT
    name = "standard input" if piped else os.fspath(path)
    if piped and sys.stdin is None:
        raise InputError("standard input is closed")
    text = decoded(read_bytes(name, _LARGEST_TEXT_BYTES, sys.stdin.buffer if piped else None), name)
    if "\0" in text:
        raise InputError(f"{name} is binary data, not text")
    passages = passages_of(text, name) if text.strip() else []
    if not any(isinstance(passage, Chat) or passage.strip() for passage in passages):
        raise InputError(f"{name} is empty")
    return Text(name, passages)


def _written(passage: str | Chat, tokenizer: Tokenizer) -> str:
    if isinstance(passage, str):
        return passage
    from dtypesweep.inputs.chat_template import render_chat

    return render_chat(passage, tokenizer)


def _token_ids(text: Text, tokenizer: Tokenizer, max_tokens: int | None) -> Array:
    limit = (max_tokens + 64) * _CHARACTERS_PER_TOKEN if max_tokens else sys.maxsize
    written, length = [], 0
    for passage in text.passages:
        written.append(_written(passage, tokenizer))
        if (length := length + len(written[-1])) > limit:
            break
    joined = "\n\n".join(written)[:limit]
    try:
        joined.encode()
    except UnicodeError as error:  # JSON can spell half of a surrogate pair
        raise InputError(f"{text.name} holds text that is not Unicode: {error}") from error
    ids = tokenizer.encode(joined)
    # A chat template may write the prefix itself, and every window is given it anyway.
    prefix = tokenizer.prefix
    repeated = len(prefix) if tuple(ids[: len(prefix)]) == prefix else 0
    return np.array(ids[repeated:][:max_tokens], np.int64)


def text_windows(
    text: Text, tokenizer: Tokenizer, vocabulary: int, length: int, max_tokens: int | None
) -> Array:
    """Gives whole windows, less the remainder; or one short window, if that is all there is."""
    ids = _token_ids(text, tokenizer, max_tokens)
    if len(ids) < 2:
        raise InputError(f"the text has {len(ids)} token(s), and needs at least 2")
    if ids.max() >= vocabulary:
        raise InputError(
            f"{tokenizer.path} gives token id {ids.max()}, past the model's vocabulary of "
            f"{vocabulary}"
        )
    length = min(length, len(ids))
    return ids[: len(ids) // length * length].astype(np.int32).reshape(-1, length)


def with_prefix(windows: Array, prefix: tuple[int, ...]) -> Array:
    """Puts a tokenizer's prefix, which is usually BOS, before each window."""
    return np.hstack([np.tile(np.array(prefix, np.int32), (len(windows), 1)), windows])
