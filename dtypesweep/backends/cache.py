"""Code objects and verdicts on disk. An entry that is damaged or unwritable is only a miss."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

_SEAL_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("DTYPESWEEP_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dtypesweep")


def _seal(key: str, content: bytes) -> bytes:
    """Covers the key too, so that an entry under another's name is refused."""
    (seal := hashlib.sha256(key.encode())).update(content)
    return seal.digest()


def fetch(key: str, folder: Path | None = None) -> bytes | None:
    try:
        with ((folder or cache_folder()) / key).open("rb") as entry:
            seal, content = entry.read(_SEAL_BYTES), entry.read()
    except OSError:
        return None
    return content if seal == _seal(key, content) else None


def store_in(folder: Path, key: str, content: bytes) -> None:
    """Raises OSError where `store` would let it pass."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with (draft := Path(scratch, key)).open("wb") as entry:
            entry.writelines([_seal(key, content), content])
        draft.replace(folder / key)


def store(key: str, content: bytes) -> None:
    with suppress(OSError):
        store_in(cache_folder(), key, content)
