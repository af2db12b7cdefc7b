"""A published checkpoint, in any of its layouts, as master weights."""

import hashlib
from dataclasses import astuple
from pathlib import Path, PureWindowsPath

import numpy as np

from dtypesweep.arrays import WORD_MASK, Array, hash_words
from dtypesweep.errors import InputError
from dtypesweep.parallel import row_blocks, thread_map
from dtypesweep.weights.architecture import EMBEDDING, HEAD
from dtypesweep.weights.config import Config
from dtypesweep.weights.files import read_json_object, refuse_impostor
from dtypesweep.weights.master import Master, MasterTensor
from dtypesweep.weights.repository import Folder, Hub, Repository
from dtypesweep.weights.safetensors_file import read_safetensors
from dtypesweep.weights.torch_file import read_torch

_WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)
_ORIGINAL_EMBEDDING = "backbone.embedding.weight"
# The original repositories ship no tokenizer. Theirs is this one, with these padded vocabularies.
_NEOX_TOKENIZER = "EleutherAI/gpt-neox-20b"
_NEOX_VOCABULARIES = range(50277, 50289)


def _read_file(path: Path) -> dict[str, Array]:
    refuse_impostor(path)
    return read_safetensors(path) if path.suffix == ".safetensors" else read_torch(path)


def _read_shards(repository: Repository, index: Path) -> dict[str, Array]:
    shard_of = read_json_object(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise InputError(f"{index} has no weight_map from tensors to file names")
    arrays: dict[str, Array] = {}
    for name in sorted(set(shard_of.values())):
        # By name, not by resolving: the hub's cache links every file to another folder.
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise InputError(f"{index} points outside its folder, to {name!r}")
        if (shard := repository.find(name)) is None:
            raise InputError(f"the shard {name!r}, which {index} names, is missing")
        held = _read_file(shard)
        for tensor in (tensor for tensor, file in shard_of.items() if file == name):
            if tensor not in held:
                raise InputError(f"{shard} lacks {tensor!r}, which its index puts there")
        arrays |= {k: v for k, v in held.items() if shard_of.get(k, name) == name}
    return arrays


def _read_weights(repository: Repository, path: Path | None) -> dict[str, Array]:
    path = path or next(filter(None, map(repository.find, _WEIGHT_FILES)), None)
    if path is None:
        raise InputError(f"{repository} holds none of {', '.join(_WEIGHT_FILES)}")
    return _read_shards(repository, path) if path.suffix == ".json" else _read_file(path)


def _same(first: Array, second: Array) -> bool:
    if first.shape != second.shape or first.ndim != 2:
        return False
    if first.__array_interface__ == second.__array_interface__:
        return True
    return all(np.array_equal(first[rows], second[rows]) for rows in row_blocks(*first.shape))


def _content_hash(tensor: MasterTensor, source: object) -> int:
    if not np.isfinite(tensor.extremes).all():
        raise InputError(f"{source}: {tensor.name!r} holds a NaN or infinite weight")

    def hash_block(rows: slice) -> int:
        return hash_words(tensor.read(rows).view("<u4").reshape(-1), rows.start * tensor.shape[1])

    return sum(thread_map(hash_block, row_blocks(*tensor.shape))) & WORD_MASK


def locate(path: Path) -> tuple[Repository, Path | None]:
    """The folder, and the weights if `path` names them. One shard stands for its whole index."""
    if path.is_dir():
        if not (path / "config.json").exists() and (gguf := next(path.glob("*.gguf"), None)):
            refuse_impostor(gguf)
        return Folder(path), None
    refuse_impostor(path)
    names_weights = path.name.endswith(".index.json") or (
        path.suffix != ".json" and "-of-" not in path.name
    )
    return Folder(path.parent), path if names_weights else None


def load_checkpoint(
    source: str, repository: Repository, weights: Path | None, headers_only: bool
) -> Master:
    config_path = repository.find("config.json")
    if config_path is None:
        raise InputError(f"--model {source}: {repository} has no config.json")
    config = Config(read_json_object(config_path), config_path)
    if headers_only and (remote := repository.remote_shapes()):
        arrays = {name: np.broadcast_to(np.float32(0), shape) for name, shape in remote.items()}
        if HEAD in arrays and not config.says_tied:
            arrays[HEAD] = np.broadcast_to(np.float32(1), arrays[HEAD].shape)
    else:
        arrays = _read_weights(repository, weights)
    if _ORIGINAL_EMBEDDING in arrays and EMBEDDING not in arrays:
        arrays[EMBEDDING] = arrays.pop(_ORIGINAL_EMBEDDING)
    if HEAD in arrays and EMBEDDING in arrays and _same(arrays[HEAD], arrays[EMBEDDING]):
        del arrays[HEAD]
    architecture = config.architecture({k: v.shape for k, v in arrays.items()}, source)
    tensors = {name: MasterTensor.of(name, arrays[name]) for name in architecture.shapes()}
    identity = architecture.family
    if not headers_only:
        content = astuple(architecture), [_content_hash(t, source) for t in tensors.values()]
        identity += ":" + hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def find_tokenizer() -> Path | None:
        own = repository.find("tokenizer.json")
        if own is None and architecture.vocabulary in _NEOX_VOCABULARIES:
            return Hub(_NEOX_TOKENIZER).find("tokenizer.json")
        return own

    return Master(source, identity, architecture, tensors, find_tokenizer=find_tokenizer)
