"""A dtype together with how its scales are shared and chosen."""

import re
from dataclasses import dataclass

from dtypesweep.errors import InputError
from dtypesweep.formats.elements import Element
from dtypesweep.formats.registry import DType, find_dtype

FITS = ("absmax", "mse")
GROUP_MULTIPLE = 16
_LARGEST_GROUP = 1 << 24


def parse_scale(text: str) -> str:
    """Gives the canonical spelling of `tensor`, `channel` or `group:N`."""
    scale = str(text).strip().lower()
    if scale in ("tensor", "channel"):
        return scale
    match = re.fullmatch(r"group:([0-9]{1,12})", scale)
    if not match:
        raise InputError(f"scale must be tensor, channel or group:N, not {text!r}")
    size = int(match[1])
    if size % GROUP_MULTIPLE or not 0 < size <= _LARGEST_GROUP:
        raise InputError(
            f"scale {scale}: N must be a multiple of {GROUP_MULTIPLE}, "
            f"from {GROUP_MULTIPLE} to {_LARGEST_GROUP}"
        )
    return f"group:{size}"


def check_fit(fit: str) -> None:
    if fit not in FITS:
        raise InputError(f"fit must be absmax or mse, not {fit!r}")


@dataclass(frozen=True)
class Storage:
    """Build one with `Storage.of`, which drops the choices that the dtype leaves no room for."""

    dtype: DType
    scale: str | None
    fit: str

    @classmethod
    def of(cls, dtype: DType | str, scale: str = "tensor", fit: str = "absmax") -> "Storage":
        dtype = dtype if isinstance(dtype, DType) else find_dtype(dtype)
        scale = parse_scale(scale)
        check_fit(fit)
        if not dtype.element.scale_bytes:
            return cls(dtype, None, "absmax")
        block = dtype.element.block
        return cls(dtype, f"group:{block}" if block else scale, fit)

    @property
    def element(self) -> Element:
        return self.dtype.element

    @property
    def group(self) -> int | None:
        """Inputs that share a scale; None when whole rows do."""
        _, _, size = (self.scale or "").partition(":")
        return int(size) if size else None

    def group_width(self, columns: int) -> int:
        return min(self.group or columns, columns)

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        if self.scale is None:
            return 0, 0
        if self.scale == "tensor":
            return 1, 1
        return rows, -(-columns // self.group_width(columns))

    def nbytes(self, rows: int, columns: int) -> int:
        scale_rows, groups = self.scale_shape(rows, columns)
        per_group = self.element.scale_bytes + 4 * self.element.has_offset
        return -(-rows * columns * self.dtype.bits // 8) + scale_rows * groups * per_group


MASTER = Storage.of("float32")
