"""ggml's rounding of activations, in float64, with each value narrowed where ggml stores it."""

import numpy as np

from dtypesweep.arrays import Array

# Significant bits, and the exponents of the smallest and the largest normal number.
_FLOATS = {"float32": (24, -126, 127), "float16": (11, -14, 15), "bfloat16": (8, -126, 127)}
# The inputs that share a scale, and the type in which the scale is stored.
_BLOCKS = {"q8_0": (32, "float16"), "q8_1": (32, "float16"), "q8_k": (256, "float32")}


def _narrowed(x: Array, name: str = "float32") -> Array:
    bits, least, most = _FLOATS[name]
    step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, least) - (bits - 1))
    nearest = np.rint(x / step) * step
    return np.where(np.abs(nearest) >= 2.0 ** (most + 1), np.copysign(np.inf, x), nearest)


def rounded_activations(x: Array, name: str) -> Array:
    """x [tokens, inputs]. `name` is a 16-bit float, or one of ggml's 8-bit blocks."""
    with np.errstate(all="ignore"):
        if name in _FLOATS:
            return _narrowed(x.astype(np.float64), name)
        width, scale_type = _BLOCKS[name]
        blocks = x.astype(np.float64).reshape(len(x), -1, width)
        largest = np.abs(blocks).max(2, keepdims=True)
        scale, inverse = _narrowed(largest / 127), _narrowed(127 / largest)
        codes = np.rint(_narrowed(blocks * np.where(np.isinf(inverse), 0, inverse)))
        values = _narrowed(codes * _narrowed(scale, scale_type))
        if name == "q8_1":
            sums = _narrowed(_narrowed(codes.sum(2, keepdims=True) * scale), "float16")
            values = np.where(np.isinf(sums), np.nan, values)
    return values.reshape(x.shape)
