"""Finds a model's tokenizer.json, and turns text into token ids with it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.repository import Folder, Hub, Repository, is_hub_id
from dtypesweep.errors import InputError
from dtypesweep.files import decoded, read_bytes
from dtypesweep.spec.master import Master

TOKENIZER = "tokenizer.json"
# The original repositories ship no tokenizer. Theirs is this one, with these padded vocabularies.
_NEOX_TOKENIZER = "EleutherAI/gpt-neox-20b"
_NEOX_VOCABULARIES = range(50277, 50289)
_OTHER_KINDS = {
    "tokenizer.model": "a SentencePiece model",
    "tokenizer.model.v3": "a SentencePiece model",
    "vocab.json": "only a vocabulary",
}
_CONVERT = (
    f"a {TOKENIZER} is needed. transformers writes one: "
    "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
)
_LARGEST_BYTES = 256 << 20


def _in_repository(repository: Repository) -> Path | None:
    if found := repository.find(TOKENIZER):
        return found
    for name, kind in _OTHER_KINDS.items():
        if repository.find(name):
            raise InputError(
                f"{repository} has {name}, which is {kind}; {_CONVERT}. "
                f"Or name one with {option('tokenizer')}"
            )
    return None


@dataclass(frozen=True)
class FoundTokenizer:
    path: Path
    # Where its config would be.
    repository: Repository


def _named(name: str) -> FoundTokenizer:
    if os.path.exists(name) and not os.path.isdir(name):
        return FoundTokenizer(Path(name), Folder(Path(name).parent))
    repository = Hub(name) if is_hub_id(name) else Folder(Path(name))
    if found := _in_repository(repository):
        return FoundTokenizer(found, repository)
    raise repository.lacks(f"{TOKENIZER}, for {option('tokenizer')}")


def find_tokenizer(
    master: Master, choice: str | os.PathLike[str] | None, warn: Callable[[str], None]
) -> FoundTokenizer:
    if choice is not None:
        return _named(os.fspath(choice))
    wanted = f"{TOKENIZER}: name one with {option('tokenizer')}"
    if not isinstance(master, Checkpoint):
        raise InputError(f"{master.source} has no {wanted}")
    if found := _in_repository(master.repository):
        return FoundTokenizer(found, master.repository)
    if master.architecture.vocabulary not in _NEOX_VOCABULARIES:
        raise master.repository.lacks(wanted)
    warn(f"{master.source} has no tokenizer; by its vocabulary, {_NEOX_TOKENIZER}'s is assumed")
    return _named(_NEOX_TOKENIZER)


def token_ids(path: Path, text: str) -> Array:
    from tokenizers import Tokenizer

    content = read_bytes(path, _LARGEST_BYTES)
    # A SentencePiece model is a protocol buffer that starts with its first piece.
    if content[0:3:2] == b"\n\n" and b"{" not in content[:8]:
        raise InputError(f"{path} is a SentencePiece model; {_CONVERT}")
    definition = decoded(content, path)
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
        cause = _OTHER_KINDS.get(path.name, str(error)[:200])
        raise InputError(f"{path} is not a usable tokenizer ({cause}); {_CONVERT}") from error
    return np.array(encoding.ids, np.int64)
