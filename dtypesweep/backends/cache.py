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
    return hashlib.sha256(key.encode() + content).digest()


def fetch(key: str) -> bytes | None:
    try:
        entry = (cache_folder() / key).read_bytes()
    except OSError:
        return None
    content = entry[_SEAL_BYTES:]
    return content if entry[:_SEAL_BYTES] == _seal(key, content) else None


def store(key: str, content: bytes) -> None:
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(_seal(key, content) + content)
            draft.replace(cache_folder() / key)
