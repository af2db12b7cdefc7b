"""A text to score, as windows of token ids."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.errors import InputError
from dtypesweep.files import decoded, reading
from dtypesweep.inputs.tokenizer import token_ids

STANDARD_INPUT = "-"
_LARGEST_TEXT_BYTES = 64 << 20
# No tokenizer averages this many characters a token, so what lies beyond cannot be scored.
_CHARACTERS_PER_TOKEN = 64
_JSON_LINES = ".jsonl", ".ndjson"
_EXPORT = "export its text as JSON Lines (.jsonl) with a `text` field"
_NOT_TEXT = {
    b"\x1f\x8b": "is compressed with gzip: unpack it first, as with gunzip",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd: unpack it first",
    b"\xfd7zXZ\0": "is compressed with xz: unpack it first",
    b"BZh91AY": "is compressed with bzip2: unpack it first",
    b"PK\3\4": "is a zip archive or an office document: save its text as a .txt file",
    b"%PDF-": "is a PDF: save its text as a .txt file",
    b"PAR1": f"is a Parquet file: {_EXPORT}",
    b"ARROW1\0": f"is an Arrow file: {_EXPORT}",
    b"\xff\xff\xff\xff": f"is an Arrow file: {_EXPORT}",
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself: run `git lfs pull`",
}


def _text_field(line: str) -> str | None:
    record = json.loads(line)
    text = record.get("text") if isinstance(record, dict) else None
    return text if isinstance(text, str) else None


def _joined_records(content: str, name: str, warn: Callable[[str], None]) -> str:
    texts, without = [], []
    # Not splitlines, which also breaks at characters that JSON may hold within a string.
    for number, line in enumerate(content.split("\n"), 1):
        try:
            if line.strip() and (text := _text_field(line)) is None:
                without.append(number)
            elif line.strip() and text:
                text.encode()  # JSON can spell half of a surrogate pair
                texts.append(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {number}, is not usable JSON: {error}") from error
    if without and not texts:
        raise InputError(f'{name}: no line has a `text` field, as in {{"text": "…"}}')
    if without:
        warn(f"{name}: {len(without)} line(s) have no `text` field, from line {without[0]} on")
    return "\n\n".join(texts)


def _looks_like_json_lines(text: str) -> bool:
    try:
        return _text_field(text.lstrip().partition("\n")[0]) is not None
    except (ValueError, RecursionError):
        return False


def read_text(path: str | os.PathLike[str], warn: Callable[[str], None]) -> str:
    piped = path == STANDARD_INPUT
    name = "standard input" if piped else os.fspath(path)
    if piped and sys.stdin is None:
        raise InputError("standard input is closed")
    with reading(name), sys.stdin.buffer if piped else open(path, "rb") as file:
        content = file.read(_LARGEST_TEXT_BYTES + 1)
    for magic, complaint in _NOT_TEXT.items():
        if content.startswith(magic):
            raise InputError(f"{name} {complaint}")
    if len(content) > _LARGEST_TEXT_BYTES:
        raise InputError(f"{name} is past the limit of {_LARGEST_TEXT_BYTES >> 20} MiB for a text")
    text = decoded(content, name)
    if "\0" in text:
        raise InputError(f"{name} is binary data, not text")
    if name.lower().endswith(_JSON_LINES):
        text = _joined_records(text, name, warn)
    elif name.lower().endswith(".json") or _looks_like_json_lines(text):
        warn(f"{name} is scored as it stands, JSON and all; only a .jsonl file's `text` is picked")
    if not text.strip():
        raise InputError(f"{name} is empty")
    return text


def text_windows(
    text: str, tokenizer: Path, vocabulary: int, length: int, max_tokens: int | None
) -> Array:
    """Gives whole windows, less the remainder; or one short window, if that is all there is."""
    if max_tokens:
        text = text[: (max_tokens + 64) * _CHARACTERS_PER_TOKEN]
    ids = token_ids(tokenizer, text)[:max_tokens]
    if len(ids) < 2:
        raise InputError(f"the text has {len(ids)} token(s), and needs at least 2")
    if ids.max() >= vocabulary:
        raise InputError(
            f"{tokenizer} gives token id {ids.max()}, past the model's vocabulary of {vocabulary}"
        )
    length = min(length, len(ids))
    return ids[: len(ids) // length * length].astype(np.int32).reshape(-1, length)
