"""Matrices, kept in a temporary file once there are too many to hold in memory."""

import pickle
import tempfile
import weakref
from typing import Generic, TypeVar

from dtypesweep.errors import InputError
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.storage import Storage

_IN_MEMORY_BYTES = 256 << 20

Key = TypeVar("Key")
Value = TypeVar("Value")


class Spill(Generic[Key, Value]):
    """Only this process can open the file, so what is unpickled is what was pickled."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[Key, int] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def put(self, key: Key, value: Value) -> None:
        try:
            self._places[key] = self._file.seek(0, 2)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(
                f"no room for matrices in {folder} ({error.strerror}): set TMPDIR"
            ) from error

    def get(self, key: Key) -> Value:
        self._file.seek(self._places[key])
        value: Value = pickle.load(self._file)
        return value


RoundedMatrices = Spill[tuple[str, Storage], Encoded]
