import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dtypesweep import DtypesweepWarning, InputError, decode, encode
from dtypesweep.formats.codec import ArraySource, Encoder, decode_rows
from dtypesweep.formats.digest import hash_matrix, weights_digest
from dtypesweep.formats.packing import pack, unpack
from dtypesweep.formats.registry import EXTENDED, STANDARD, find_dtype, select_dtypes
from dtypesweep.formats.storage import Storage

NAMES = [dtype.name for dtype in STANDARD + EXTENDED]
every_dtype = pytest.mark.parametrize("name", NAMES)
SCALES = ["tensor", "channel", "group:16", "group:32", "group:64", "group:128"]
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)
matrices = arrays(
    np.float32,
    st.tuples(st.integers(1, 10), st.integers(1, 70)),
    elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rounded(values, name, **options):
    return decode(encode(np.array(values, np.float32), name, **options))


def test_all_is_the_34_in_order():
    order = """float64 float32 float16 bfloat16 fp8e4m3 fp8e5m2 int64 int32 int16 int8 uint64 uint32
    uint16 uint8 int4 uint4 fp4 int2 uint2 ternary binary int uint uintptr complex64 complex128 nf4
    fp6 int6 uint6 int5 uint5 int3 uint3"""
    assert [dtype.name for dtype in select_dtypes("all")] == order.split()
    assert sum(dtype.bits for dtype in STANDARD) == 825


def test_names_take_any_case_spaces_and_aliases():
    chosen = select_dtypes([" FP16 , bf16", "half,float8_e4m3fn", "F32"])
    assert [dtype.name for dtype in chosen] == ["float16", "bfloat16", "fp8e4m3", "float32"]


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 9, 12, 15])
@pytest.mark.parametrize("count", [1, 7, 8, 9, 111])
def test_codes_are_one_little_endian_bit_stream(bits, count):
    code_type = np.min_scalar_type((1 << bits) - 1)
    codes = np.random.default_rng(count).integers(0, 1 << bits, count, code_type)
    number = sum(int(code) << bits * i for i, code in enumerate(codes))
    stream = pack(codes, bits)
    assert stream.tobytes() == number.to_bytes(-(-count * bits // 8), "little")
    assert unpack(stream, bits, count, code_type).tolist() == codes.tolist()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8, 16])
def test_every_integer_code_round_trips(bits):
    top = 2 ** (bits - 1) - 1
    signed, unsigned = np.arange(-top, top + 1), np.arange(2**bits)
    assert rounded(signed, f"int{bits}").tolist() == signed.tolist()
    assert rounded(unsigned - 3, f"uint{bits}").tolist() == (unsigned - 3).tolist()
    element = find_dtype(f"int{bits}").element
    levels = element.levels(unsigned.astype(element.code_type))
    assert levels.tolist() == [code - 2**bits * (code > top) for code in unsigned]


def test_ties_and_thresholds():
    below_half = np.nextafter(np.float32(0.5), 0)
    assert rounded([7, 0.5, -0.5, 2.5, below_half], "int4").tolist() == [7, 1, -1, 3, 0]
    assert rounded([0, 3, 0.5, 1.5], "uint2").tolist() == [0, 3, 1, 2]
    assert rounded([2, 1, -1, 1.01, -1.01], "ternary").tolist() == [2, 0, 0, 2, -2]
    assert rounded([2, 0, -0.0, -1e-9], "binary").tolist() == [2, 2, 2, -2]
    first_level = np.float32(0.07958029955625534)
    tie = first_level / 2
    assert rounded([1, tie, np.nextafter(tie, 1)], "nf4").tolist() == [1, 0, first_level]


def test_nf4_takes_the_nearest_of_its_16_levels():
    levels = find_dtype("nf4").element.levels(np.arange(16, dtype=np.uint8))
    weights = np.linspace(-1, 1, 4001, dtype=np.float32)
    nearest = levels[np.abs(weights[:, None].astype("f8") - levels).argmin(1)]
    assert rounded(weights, "nf4").tolist() == nearest.tolist()
    assert len(set(nearest)) == 16


@every_dtype
@pytest.mark.parametrize("shape", [(5, 48), (3, 37)])
def test_a_short_last_group_has_its_own_scale_and_bytes(name, shape):
    weights, element = normal(*shape), find_dtype(name).element
    for width in (32, 64, 128):
        encoded = encode(weights, name, scale=f"group:{width}")
        width = element.block or width
        groups = [[row[i : i + width] for i in range(0, len(row), width)] for row in weights]
        one_by_one = [np.concatenate([rounded(group, name) for group in row]) for row in groups]
        np.testing.assert_array_equal(decode(encoded), one_by_one)
        extra = sum(map(len, groups)) * (element.scale_bytes + 4 * name.startswith("uint"))
        assert encoded.nbytes == -(-weights.size * element.bits // 8) + extra
        assert encoded.nbytes == Storage.of(name, f"group:{width}").nbytes(*shape)


@every_dtype
def test_a_zero_row_decodes_to_zeros(name):
    weights = normal(3, 40)
    weights[1] = 0
    for fit in ("absmax", "mse"):
        assert not rounded(weights, name, scale="channel", fit=fit)[1].any()
    assert not encode(np.zeros((2, 9)), name).packed.any()


@every_dtype
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::dtypesweep.DtypesweepWarning")
@pytest.mark.parametrize("size", [1e-45, 1e-38, 3e38])
def test_extreme_groups_stay_finite(name, size):
    weights = np.linspace(-size, size, 32)
    for fit in ("absmax", "mse"):
        values = rounded(weights, name, scale="group:16", fit=fit)
        assert np.isfinite(values).all()
        assert values[0] <= 0 <= values[-1]


@pytest.mark.parametrize(
    ("name", "weight", "limit"),
    [("float16", 7e4, 65504), ("bfloat16", 3.4e38, 255 * 2.0**120), ("ternary", 3e38, 2.0**126)],
)
def test_overflow_saturates_with_a_warning(name, weight, limit):
    with pytest.warns(DtypesweepWarning, match="saturate"):
        assert rounded([weight, -weight], name).tolist() == [limit, -limit]


@every_dtype
def test_a_transposed_or_sliced_array_is_as_its_copy(name):
    for view in normal(40, 20).T, normal(20, 80)[::2, 1::2]:
        strided, copied = (encode(a, name, scale="group:16") for a in (view, view.copy()))
        assert hash_matrix(strided) == hash_matrix(copied)


@pytest.mark.parametrize("bad", [[np.nan], [1, np.inf], [1e300], [], ["a"], [1j]])
def test_unusable_arrays_are_refused(bad):
    with pytest.raises(InputError):
        encode(bad, "int4")


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 17)])
def test_any_shape_comes_back(shape):
    weights = normal(*shape)
    assert decode(encode(weights, "float32")).shape == shape
    assert decode(encode(weights, "int3", scale="group:16")).shape == shape


@every_dtype
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::dtypesweep.DtypesweepWarning")
@seeded
@given(matrices, st.sampled_from(SCALES))
def test_finite_weights_decode_to_finite_values(name, weights, scale):
    values = decode(encode(weights, name, scale=scale))
    assert values.shape == weights.shape
    assert np.isfinite(values).all()


@pytest.mark.parametrize("name", [n for n in NAMES if n.startswith(("int", "uint"))])
@seeded
@given(matrices)
def test_integers_are_within_half_a_step(name, weights):
    weights = weights.clip(-(2.0**126), 2.0**126)
    bits, top = find_dtype(name).bits, float(np.abs(weights).max())
    step = 2 * top / (2**bits - 1) if name[0] == "u" else top / (2 ** (bits - 1) - 1)
    allowed = 1e-6 * top + (2e-26 if bits > 16 else step / 2 + 2.0 ** (bits - 149))
    assert np.abs(rounded(weights, name).astype("f8") - weights).max() <= allowed


@pytest.mark.parametrize("name", [n for n in NAMES if n.startswith("uint")])
def test_unsigned_keeps_a_constant_group(name):
    assert (rounded(np.full(20, -0.37), name) == np.float32(-0.37)).all()


@every_dtype
@pytest.mark.parametrize("scale", ["tensor", "channel", "group:32"])
def test_mse_is_never_worse_and_narrow_dtypes_gain(name, scale):
    weights = normal(40, 100) ** 3
    plain, fitted = (
        (rounded(weights, name, scale=scale, fit=fit).astype("f8") - weights) ** 2
        for fit in ("absmax", "mse")
    )
    axis = None if scale == "tensor" else 1
    assert (fitted.sum(axis) <= plain.sum(axis) * (1 + 1e-12)).all()
    if find_dtype(name).bits <= 3:
        assert fitted.sum() < 0.9 * plain.sum()


@pytest.mark.parametrize("scale", ["tensor", "group:48"])
@pytest.mark.parametrize("fit", ["absmax", "mse"])
def test_threaded_blocks_agree_with_any_rows_alone(scale, fit):
    encoder = Encoder(ArraySource(normal(1100, 501)), Storage.of("uint3", scale, fit))
    encoded = encoder.encode()
    for rows in slice(0, 1100), slice(517, 531):
        np.testing.assert_array_equal(decode_rows(encoded, rows), encoder.rounded(rows))


def test_the_digest_is_as_documented():
    def summed(words):
        total = 0
        for position, word in enumerate(words):
            z = (word + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            total += z ^ z >> 31
        return (total % 2**64).to_bytes(8, "little")

    encoded = encode(normal(3, 37), "uint5", scale="group:16")
    stream = encoded.packed.tobytes()
    codes = [int.from_bytes(stream[i : i + 8], "little") for i in range(0, len(stream), 8)]
    scales, offsets = (a.view("u4").ravel().tolist() for a in (encoded.scales, encoded.offsets))
    by_hand = hashlib.sha256(b"".join(map(summed, (codes, scales, offsets)))).hexdigest()[:16]
    assert weights_digest([hash_matrix(encoded)]) == by_hand
