"""A text to score, as windows of token ids."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.errors import InputError
from dtypesweep.weights.files import reading, refuse_impostor
from dtypesweep.weights.master import Master
from dtypesweep.weights.repository import Folder, Hub, is_hub_id

_LARGEST_TEXT_BYTES = 64 << 20
# No tokenizer averages this many characters a token, so what lies beyond cannot be scored.
_CHARACTERS_A_TOKEN = 64


def _decoded(content: bytes, name: object) -> str:
    """UTF-8, -16 or -32, with any byte-order mark dropped and every line ending made \\n."""
    encoding = json.detect_encoding(content)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding} text: save it as UTF-8 ({error})") from error


def read_text(path: str | os.PathLike[str]) -> str:
    name = "standard input" if path == "-" else os.fspath(path)
    with reading(name), sys.stdin.buffer if path == "-" else open(path, "rb") as file:
        content = file.read(_LARGEST_TEXT_BYTES + 1)
    if len(content) > _LARGEST_TEXT_BYTES:
        raise InputError(f"{name} is past the limit of {_LARGEST_TEXT_BYTES >> 20} MiB for a text")
    text = _decoded(content, name)
    if "\0" in text:
        raise InputError(f"{name} is binary data, not text")
    if not text.strip():
        raise InputError(f"{name} is empty")
    return text


def _tokenizer_file(master: Master, choice: str | os.PathLike[str] | None) -> Path:
    if choice is None:
        if found := master.find_tokenizer():
            return found
        raise InputError(f"{master.source} has no tokenizer.json: name one with --tokenizer")
    name = os.fspath(choice)
    if os.path.isfile(name):
        return Path(name)
    if found := (Hub(name) if is_hub_id(name) else Folder(Path(name))).find("tokenizer.json"):
        return found
    raise InputError(f"--tokenizer {name}: no tokenizer.json there")


def _token_ids(path: Path, text: str) -> Array:
    from tokenizers import Tokenizer

    refuse_impostor(path)
    with reading(path):
        definition = _decoded(path.read_bytes(), path)
    try:
        tokenizer: Any = Tokenizer.from_str(definition)
        # A saved tokenizer may cut or pad what it encodes. The API changed in tokenizers 1.0.
        if hasattr(tokenizer, "compile"):
            whole = {"padding": None, "truncation": None}
            encoding = tokenizer.compile().encode(text, add_special_tokens=False, **whole)
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
            encoding = tokenizer.encode(text, add_special_tokens=False)
    except Exception as error:  # the library raises the base class
        raise InputError(f"{path} is not a usable tokenizer: {error}") from error
    return np.array(encoding.ids, np.int64)


def text_windows(
    text: str,
    master: Master,
    tokenizer: str | os.PathLike[str] | None,
    length: int,
    max_tokens: int | None,
) -> Array:
    """Whole windows, less the remainder; or one short window, if that is all there is."""
    path = _tokenizer_file(master, tokenizer)
    if max_tokens:
        text = text[: (max_tokens + 64) * _CHARACTERS_A_TOKEN]
    ids = _token_ids(path, text)[:max_tokens]
    if len(ids) < 2:
        raise InputError(f"--text has {len(ids)} token(s), and scoring needs at least 2")
    if ids.max() >= (vocabulary := master.architecture.vocabulary):
        raise InputError(
            f"{path} gives token id {ids.max()}, past the model's vocabulary of {vocabulary}"
        )
    length = min(length, len(ids))
    return ids[: len(ids) // length * length].astype(np.int32).reshape(-1, length)
