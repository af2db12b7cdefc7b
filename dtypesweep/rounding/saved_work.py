"""The results of a long job's steps, kept on disk so that the job can go on after it is stopped."""

import hashlib
import io
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends import cache
from dtypesweep.errors import InputError
from dtypesweep.formats.codec import Encoded, arrays_of, encoded_from
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import thread_map

# A matrix is saved in pieces, so that threads can share the reading and the checksums.
_PIECE_BYTES = 4 << 20


class NoSavedWork:
    """A step is anything whose repr says what it is."""

    def recall(self, step: object) -> Array | None:
        return None

    def keep(self, step: object, result: Array) -> None:
        pass


class SavedWork(NoSavedWork):
    """`context` says all else that the steps' results depend on. A damaged one is simply absent."""

    def __init__(self, folder: Path, context: object) -> None:
        self.folder, self._context = folder, hashlib.sha256(ascii(context).encode()).hexdigest()

    def _key(self, step: object) -> str:
        return hashlib.sha256(ascii((self._context, step)).encode()).hexdigest()

    def part(self, step: object) -> "SavedWork":
        """Gives the work of one step, in a folder of its own."""
        return SavedWork(self.folder / (key := self._key(step))[:16], key)

    def recall_arrays(self, step: object) -> dict[str, Array] | None:
        content = cache.fetch(self._key(step), self.folder)
        return None if content is None else dict(np.load(io.BytesIO(content)))

    def keep_arrays(self, step: object, arrays: Mapping[str, Array]) -> None:
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        try:
            cache.store_in(self.folder, self._key(step), content.getvalue())
        except OSError as error:
            raise InputError(f"cannot save work in {self.folder}: {error.strerror}") from error

    def recall(self, step: object) -> Array | None:
        arrays = self.recall_arrays(step)
        return None if arrays is None else arrays["result"]

    def keep(self, step: object, result: Array) -> None:
        self.keep_arrays(step, {"result": result})

    @contextmanager
    def drafts(self) -> Iterator[Path]:
        """Gives an empty folder on the same disk. A run that was killed may have left another."""
        for stale in self.folder.glob("drafts-*"):
            shutil.rmtree(stale, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with tempfile.TemporaryDirectory(dir=self.folder, prefix="drafts-") as drafts:
                yield Path(drafts)
        finally:
            with suppress(OSError):
                self.folder.rmdir()


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class SavedMatrices:
    """One mix's rounded matrices, by name and storage. Each depends on all those before it."""

    def __init__(self, work: SavedWork, mix: object) -> None:
        self._work, self._whole = work.part(mix), set[tuple[str, Storage]]()

    def discard(self) -> None:
        shutil.rmtree(self._work.folder, ignore_errors=True)
        self._whole.clear()

    def _recall(self, key: tuple[str, Storage]) -> dict[str, Array] | None:
        if (first := self._work.recall_arrays((key, 0))) is None:
            return None
        later = [(key, number) for number in range(1, first["pieces"].item())]
        pieces = [first, *filter(None, thread_map(self._work.recall_arrays, later))]
        if len(pieces) <= len(later):
            return None
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in first}

    def __contains__(self, key: tuple[str, Storage]) -> bool:
        if key not in self._whole and self._recall(key) is not None:
            self._whole.add(key)
        return key in self._whole

    def put(self, key: tuple[str, Storage], value: Encoded) -> None:
        count = -(-value.nbytes // _PIECE_BYTES)
        arrays = arrays_of(value) | {"pieces": np.array(count)}
        split = {name: np.array_split(np.atleast_1d(arrays[name]), count) for name in arrays}
        for number in range(count):
            self._work.keep_arrays((key, number), {name: split[name][number] for name in split})
        self._whole.add(key)

    def get(self, key: tuple[str, Storage]) -> Encoded:
        if (arrays := self._recall(key)) is None:
            raise InputError(f"{self._work.folder} was changed during the run: run it again")
        return encoded_from(key[1], arrays)
