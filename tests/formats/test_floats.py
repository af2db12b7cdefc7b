"""Every bit pattern of the float formats, against gfloat and ml_dtypes."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats

from dtypesweep import Encoded, decode, encode
from dtypesweep.formats.packing import pack
from dtypesweep.formats.registry import find_dtype
from dtypesweep.formats.storage import Storage
from dtypesweep.verify.expected import reference_decode

GFLOAT = {
    "float16": formats.format_info_binary16,
    "bfloat16": formats.format_info_bfloat16,
    "fp8e4m3": formats.format_info_ocp_e4m3,
    "fp8e5m2": formats.format_info_ocp_e5m2,
    "fp6": formats.format_info_ocp_e3m2,
    "fp6e2m3": formats.format_info_ocp_e2m3,
    "fp4": formats.format_info_ocp_e2m1,
}
for fnuz, precision, bias in ("fp8e4m3fnuz", 4, 8), ("fp8e5m2fnuz", 3, 16):
    GFLOAT[fnuz] = gfloat.FormatInfo(
        fnuz,
        8,
        precision,
        bias=bias,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=False,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    )
MX = {
    "mxfp8": formats.format_info_mxfp8_e4m3,
    "mxfp6": formats.format_info_mxfp6_e3m2,
    "mxfp4": formats.format_info_mxfp4_e2m1,
}


def all_values(name):
    info = GFLOAT[name]
    return gfloat.decode_ndarray(info, np.arange(2**info.k))


def finite_values_ties_and_neighbours(name):
    values = all_values(name)
    finite = np.unique(values[np.isfinite(values)])
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    neighbours = [np.nextafter(ties, np.float32(end)) for end in (np.inf, -np.inf)]
    return np.concatenate([finite.astype(np.float32), ties, *neighbours])


@pytest.mark.parametrize("name", GFLOAT)
def test_every_code_decodes_as_gfloat_says(name):
    element, values = find_dtype(name).element, all_values(name)
    codes = np.arange(len(values)).astype(element.code_type)
    levels = element.levels(codes)
    np.testing.assert_array_equal(levels, values)
    stored = Encoded(Storage.of(name), codes.shape, pack(codes, element.bits), None, None)
    np.testing.assert_array_equal(reference_decode(stored)[0], values)
    assert (np.signbit(levels) == np.signbit(values))[~np.isnan(values)].all()


@pytest.mark.parametrize("name", GFLOAT)
def test_every_value_and_tie_rounds_as_gfloat_says(name):
    # The largest finite value is among them, so the scale is 1.
    weights = finite_values_ties_and_neighbours(name)
    expected = gfloat.round_ndarray(GFLOAT[name], weights.astype(np.float64), sat=True)
    np.testing.assert_array_equal(decode(encode(weights, name)), expected)


@pytest.mark.parametrize("name", [name for name in GFLOAT if name != "float16"])
def test_the_bytes_are_those_of_ml_dtypes(name):
    dtype, weights = find_dtype(name), finite_values_ties_and_neighbours(name)
    theirs = next(n for n in (name, *dtype.aliases) if hasattr(ml_dtypes, n))
    codes = dtype.element.codes(weights, weights.min(keepdims=True), weights.max(keepdims=True))
    assert codes.tobytes() == weights.astype(getattr(ml_dtypes, theirs)).tobytes()


def test_fp8e4m3_is_ocp_and_saturates():
    element = find_dtype("fp8e4m3").element
    levels = element.levels(np.array([0x38, 0x7E, 0x80], np.uint8))
    assert levels.tobytes() == np.array([1, 448, -0.0], np.float32).tobytes()
    ends = np.float32([-448]), np.float32([448])
    assert element.codes(np.float32([449, 465, -1e9]), *ends).tolist() == [0x7E, 0x7E, 0xFE]


@pytest.mark.parametrize("name", MX)
@pytest.mark.parametrize("size", [0, 1e-41, 1e-37, 1e-3, 1, 1e30])
def test_mx_blocks_are_as_gfloat_makes_them(name, size):
    weights = (np.random.default_rng(1).standard_normal((6, 32)) * size).astype(np.float32)
    encoded = encode(weights, name)
    blocks = weights.astype(np.float64)
    expected = [gfloat.quantize_block(MX[name], row, gfloat.compute_scale_amax) for row in blocks]
    np.testing.assert_array_equal(decode(encoded), np.float32(expected))
    assert encoded.nbytes == 6 * MX[name].block_size_bytes
