"""ggml's IQ2 and IQ3 types against the `gguf` package, and against ggml's own encoder."""

import ctypes

import gguf
import numpy as np
import pytest

from dtypesweep import decode, encode, sweep
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.formats.storage import Storage
from dtypesweep.runtimes.llama_cpp.blocks import ggml_bytes
from dtypesweep.verify.expected import reference_decode
from tests.formats.test_block_formats import matrices, squared_error
from tests.helpers import LLAMA_CPP, MAMBA2_256

BLOCK_BYTES = {"iq3_s": 110, "iq3_xxs": 98, "iq2_s": 82, "iq2_xs": 74, "iq2_xxs": 66}
every_type = pytest.mark.parametrize("name", BLOCK_BYTES)


def by_the_package(content, name):
    return gguf.dequantize(content, gguf.GGMLQuantizationType[name.upper()])


def test_the_set():
    assert [dtype.name for dtype in select_dtypes("iq")] == [*BLOCK_BYTES]


@every_type
def test_any_bytes_decode_bit_for_bit_as_the_package_has_them(name):
    random, made = np.random.default_rng(0), encode(np.zeros((1, 256)), name)
    blocks = 1024  # enough for every entry
    words = random.integers(0, 1 << 16, (blocks, made.scales.size), np.uint16)
    words[:, 0] = random.standard_normal(blocks).astype("f2").view("u2")
    packed = random.integers(0, 256, blocks * made.packed.size, np.uint8)
    encoded = Encoded(Storage.of(name), (blocks // 2, 512), packed, words.reshape(512, -1), None)
    content = ggml_bytes(encoded)
    assert content.nbytes == encoded.nbytes == blocks * BLOCK_BYTES[name]
    theirs = by_the_package(content, name)
    assert decode(encoded).tobytes() == theirs.tobytes()
    np.testing.assert_array_equal(reference_decode(encoded), theirs)


@pytest.mark.llama_cpp
@every_type
def test_against_the_encoder_of_llama_quantize(name):
    quantize = ctypes.CDLL(LLAMA_CPP["8646"].parent / "lib" / "libggml-base.so").ggml_quantize_chunk
    quantize.argtypes = ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p
    kind, even = gguf.GGMLQuantizationType[name.upper()], np.ones(512, np.float32)
    trained, _, _, heavy_tailed, _ = matrices()
    for weights in trained, heavy_tailed:
        ours = ggml_bytes(encode(weights, name, fit="mse"))
        theirs = np.zeros_like(ours)
        quantize(kind, weights.ctypes.data, theirs.ctypes.data, 0, *weights.shape, even.ctypes.data)
        errors = [squared_error(by_the_package(each, name), weights) for each in (ours, theirs)]
        assert errors[0] < errors[1]


@every_type
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::dtypesweep.DtypesweepWarning")
@pytest.mark.parametrize("size", [0, 1e-45, 1e-20, 7e4, 3e38])
def test_zeros_and_extremes_stay_finite(name, size):
    values = decode(encode(np.linspace(-size, size, 512).reshape(2, -1) * [[1], [0]], name))
    assert np.isfinite(values).all()
    assert not values[1].any()


def test_a_sweep_is_verified_and_loses_more_with_fewer_bits(backend):
    report = sweep("iq3_s,iq2_xxs", model=MAMBA2_256, seq_len=16, backend=backend)
    finer, coarser = report.results
    assert (report.ok, finer.fallbacks, coarser.bits_per_weight) == (True, {}, 66 / 32)
    assert 0 < 1.5 * finer.format_error < coarser.format_error < 0.5
