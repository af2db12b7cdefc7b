"""ggml's block formats against the `gguf` package and ggml's own library, and NVFP4."""

import ctypes

import gguf
import ml_dtypes
import numpy as np
import pytest

from dtypesweep import DtypesweepWarning, decode, encode
from dtypesweep.checkpoints.load import load_master
from dtypesweep.formats.codec import ArraySource, Encoder, take_rows
from dtypesweep.formats.digest import hash_matrix, weights_digest
from dtypesweep.formats.registry import select_dtypes
from dtypesweep.formats.storage import Storage
from dtypesweep.runtimes.llama_cpp.blocks import ggml_bytes
from dtypesweep.verify.expected import reference_decode
from tests.helpers import LLAMA_CPP, MAMBA, MAMBA2_256

PLAIN = "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"
NAMES = "q8_0 q6_k q5_k q5_1 q5_0 q4_k q4_1 q4_0 iq4_nl iq4_xs q3_k q2_k".split()  # noqa: SIM905
every_format = pytest.mark.parametrize("name", [*NAMES, "nvfp4"])


def matrices():
    random = np.random.default_rng(0)
    trained = load_master(MAMBA2_256).tensors["backbone.layers.2.mixer.out_proj.weight"]
    awkward = random.standard_normal((64, 512))
    awkward[0], awkward[1], awkward[2], awkward[3] = 0, -0.0, 0.3, np.arange(512) % 31 - 15
    drawn = random.standard_t(3, (64, 512)) / 50, random.uniform(-1e-3, 1e-3, (64, 512))
    return [trained.read(slice(0, 64)), *map(np.float32, (awkward, awkward + 2, *drawn))]


def squared_error(values, weights):
    return np.square(values.astype("f8") - weights).sum()


def test_the_set():
    assert [dtype.name for dtype in select_dtypes("gguf")] == NAMES


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fit", ["absmax", "mse"])
def test_the_package_and_the_reference_decode_our_bytes_alike(name, fit):
    for weights in matrices():
        encoded = encode(weights, name, fit=fit)
        content, values = ggml_bytes(encoded), decode(encoded)
        theirs = gguf.dequantize(content, gguf.GGMLQuantizationType[name.upper()])
        np.testing.assert_array_equal(values, theirs)
        np.testing.assert_array_equal(values, reference_decode(encoded))
        assert content.nbytes == encoded.nbytes == Storage.of(name).nbytes(*weights.shape)


@pytest.mark.parametrize("name", PLAIN)
def test_plain_types_are_the_packages_bytes_and_a_search_beats_them(name):
    trained, *_, uniform = matrices()
    for weights in trained, uniform:
        encoded, theirs = (
            encode(weights, name),
            gguf.quantize(weights, gguf.GGMLQuantizationType[name.upper()]),
        )
        assert ggml_bytes(encoded).tobytes() == theirs.tobytes()
        searched = decode(encode(weights, name, fit="mse"))
        assert squared_error(searched, weights) < 0.95 * squared_error(decode(encoded), weights)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", NAMES)
def test_against_the_encoder_of_llama_quantize(name):
    quantize = ctypes.CDLL(LLAMA_CPP["8646"].parent / "lib" / "libggml-base.so").ggml_quantize_chunk
    quantize.argtypes = ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p
    kind = gguf.GGMLQuantizationType[name.upper()]
    for weights in matrices():
        encoded = encode(weights, name)
        theirs = np.zeros_like(ggml_bytes(encoded))
        quantize(kind, weights.ctypes.data, theirs.ctypes.data, 0, *weights.shape, None)
        if name in PLAIN:
            assert ggml_bytes(encoded).tobytes() == theirs.tobytes()
        their_error = squared_error(gguf.dequantize(theirs, kind), weights)
        assert squared_error(decode(encoded), weights) <= 1.02 * their_error


def test_nvfp4_is_e2m1_under_e4m3_under_float32():
    weights = matrices()[3][:, :40]
    encoded, groups = encode(weights, "nvfp4"), np.pad(weights, ((0, 0), (0, 8))).reshape(64, 3, 16)
    outer = np.abs(weights).max() / np.float32(6 * 448)
    inner = (np.abs(groups).max(2, keepdims=True) / 6 / outer).astype(ml_dtypes.float8_e4m3fn)
    scales = inner.astype("f4") * outer
    levels = np.clip(groups / scales, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype("f4")
    np.testing.assert_array_equal(decode(encoded), (levels * scales).reshape(64, -1)[:, :40])
    assert encoded.nbytes == 64 * 20 + 64 * 3 + 4
    assert hash_matrix(encoded)[:3] == hash_matrix(doubled := encode(2 * weights, "nvfp4"))[:3]
    assert weights_digest([hash_matrix(encoded)]) != weights_digest([hash_matrix(doubled)])


@every_format
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::dtypesweep.DtypesweepWarning")
@pytest.mark.parametrize("size", [0, 1e-45, 1e-38, 1e-20, 7e4, 3e38])
def test_zeros_and_extremes_stay_finite(name, size):
    weights = np.linspace(-size, size, 512).reshape(2, -1) * [[1], [0]]
    for fit in "absmax", "mse":
        values = decode(encode(weights, name, fit=fit))
        assert np.isfinite(values).all()
        assert not values[1].any()


@every_format
def test_a_row_is_encoded_alike_alone(name):
    storage = Storage.of(name, fit="mse")
    encoder = Encoder(ArraySource(matrices()[0][:, : max(storage.scaling.block, 16)]), storage)
    for rows in slice(5, 6), slice(9, 30):
        assert hash_matrix(encoder.encode(rows)) == hash_matrix(take_rows(encoder.encode(), rows))


@pytest.mark.parametrize(
    ("name", "columns", "used"),
    [("q4_k", 96, "q5_0"), ("q2_k", 32, "iq4_nl"), ("q6_k", 48, "float16"), ("q4_0", 8, "float16")],
)
def test_rows_that_blocks_do_not_divide_fall_back(name, columns, used):
    with pytest.warns(DtypesweepWarning, match=f"stored in {used}"):
        assert encode(np.ones((3, columns)), name).dtype == used


def test_rows_say_what_fell_back(backend, cli):
    options = "--model", MAMBA, "--dtype", "q4_k,nvfp4", "--seq-len", 16
    q4_k, nvfp4 = cli(*options, "--backend", backend, "--format", "json").json["results"]
    assert (q4_k["status"], nvfp4["status"], nvfp4["fallbacks"]) == ("pass", "pass", {})
    assert q4_k["fallbacks"] == {"embedding": "q5_0", "in_proj": "q5_0", "dt_proj": "float16"}
    layer = 512 * 128 * 22 // 32 + (40 + 128) * 144 + 256 * 8 * 2
    assert q4_k["weight_bytes"] == 512 * 128 * 22 // 32 + 3 * layer
    assert "dt_proj to float16" in cli(*options[:4], "--dry-run", "--format", "table").out
    lines = cli(*options, "--backend", backend).out
    assert "fallbacks=embedding:q5_0," in lines
    assert "dtypes=0; gguf formats=1; other formats=1;" in lines


def test_bench_and_sensitivity_take_them(backend, cli, monkeypatch):
    monkeypatch.setattr("dtypesweep.backends.cpu.host.HostBackend.flush_bytes", 1 << 16)
    options = "--dtype", "q3_k", "--backend", backend, "--format", "json"
    for columns, size, fallbacks in (256, 110, {}), (32, 18, {"matrix": "iq4_nl"}):
        (row,) = cli("bench", "--op", "linear", "--shape", f"16x{columns}", *options).json[
            "results"
        ]
        assert (row["status"], row["bytes_moved"], row["fallbacks"]) == (
            "pass",
            16 * size,
            fallbacks,
        )
    rows = cli("sensitivity", "--model", MAMBA, "--seq-len", 8, *options).json["results"]
    assert {row["status"] for row in rows} == {"pass"}
    assert {"A_log": "float16"} in [row["fallbacks"] for row in rows]


def test_check_passes(backend, cli):
    options = "--dtype", "gguf,nvfp4", "--iterations", 1, "--op", "decode,encode,embed,block"
    run = cli(
        "check", "--backend", backend, *options, *["--kernels", "portable"] * (backend == "cpu")
    )
    assert (run.code, "NOTHING" in run.out) == (0, False), run.out
