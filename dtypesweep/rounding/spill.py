"""Rounded matrices, kept in a temporary file once there are too many to hold in memory."""

import pickle
import tempfile
import weakref

from dtypesweep.errors import InputError
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.storage import Storage

HELD_BYTES = 256 << 20

Key = tuple[str, Storage]


class Spill:
    """Only this process can open the file, so what is unpickled is what was pickled."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(HELD_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[Key, int] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._places

    def put(self, key: Key, encoded: Encoded) -> None:
        try:
            self._places[key] = self._file.seek(0, 2)
            pickle.dump(encoded, self._file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(
                f"no room for rounded weights in {folder} ({error.strerror}): set TMPDIR"
            ) from error

    def get(self, name: str, storage: Storage) -> Encoded:
        self._file.seek(self._places[name, storage])
        encoded: Encoded = pickle.load(self._file)
        return encoded
