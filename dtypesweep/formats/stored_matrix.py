"""A matrix in a storage, whether it is rounded when it is asked for or was rounded beforehand."""

from functools import cached_property

from dtypesweep.formats.codec import Encoded, Encoder, MatrixSource, take_rows
from dtypesweep.formats.storage import Storage


class StoredMatrix:
    """`rounded` is for weights that do not follow from the master alone, as GPTQ's don't."""

    def __init__(
        self, master: MatrixSource, storage: Storage, rounded: Encoded | None = None
    ) -> None:
        self.master, self.storage, self.rounded = master, storage, rounded

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.master, self.storage)

    def encode(self, rows: slice | None = None) -> Encoded:
        """Gives all the rows, or some of them as a matrix of their own, as the host stores them."""
        if self.rounded is None:
            return self._encoder.encode(rows or slice(None))
        return take_rows(self.rounded, rows) if rows else self.rounded
