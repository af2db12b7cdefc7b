"""Finds a model's tokenizer.json."""

import os
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.arguments import option
from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.repository import Folder, Hub, Repository, is_hub_id
from dtypesweep.errors import InputError, warn
from dtypesweep.spec.master import Master

TOKENIZER = "tokenizer.json"
# The original repositories ship no tokenizer. Theirs is this one, with these padded vocabularies.
_NEOX_TOKENIZER = "EleutherAI/gpt-neox-20b"
_NEOX_VOCABULARIES = range(50277, 50289)
OTHER_KINDS = {
    "tokenizer.model": "a SentencePiece model",
    "tokenizer.model.v3": "a SentencePiece model",
    "vocab.json": "only a vocabulary",
}
HOW_TO_CONVERT = (
    f"a {TOKENIZER} is needed. transformers writes one: "
    "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
)


def _in_repository(repository: Repository) -> Path | None:
    if found := repository.companion(TOKENIZER):
        return found
    for name, kind in OTHER_KINDS.items():
        if repository.find(name):
            raise InputError(
                f"{repository} has {name}, which is {kind}; {HOW_TO_CONVERT}. "
                f"Or name one with {option('tokenizer')}"
            )
    return None


@dataclass(frozen=True)
class TokenizerSource:
    path: Path
    # Where its config would be.
    repository: Repository


def _named(name: str) -> TokenizerSource:
    if os.path.exists(name) and not os.path.isdir(name):
        return TokenizerSource(Path(name), Folder(Path(name).parent))
    repository = Hub(name) if is_hub_id(name) else Folder(Path(name))
    if found := _in_repository(repository):
        return TokenizerSource(found, repository)
    raise repository.lacks(f"{TOKENIZER}, for {option('tokenizer')}")


def has_tokenizer(master: Master) -> bool:
    return isinstance(master, Checkpoint) and master.repository.companion(TOKENIZER) is not None


def find_tokenizer(master: Master, choice: str | os.PathLike[str] | None) -> TokenizerSource:
    if choice is not None:
        return _named(os.fspath(choice))
    wanted = f"{TOKENIZER}: name one with {option('tokenizer')}"
    if not isinstance(master, Checkpoint):
        raise InputError(f"{master.source} has no {wanted}")
    if found := _in_repository(master.repository):
        return TokenizerSource(found, master.repository)
    if master.architecture.vocabulary not in _NEOX_VOCABULARIES:
        raise master.repository.lacks(wanted)
    warn(f"{master.source} has no tokenizer; by its vocabulary, {_NEOX_TOKENIZER}'s is assumed")
    return _named(_NEOX_TOKENIZER)
