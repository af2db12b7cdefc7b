"""The compiled kernels give the reference's results, and NumPy's bits where those are stored."""

import platform
import warnings

import numpy as np
import pytest

from dtypesweep import build_model, mount
from dtypesweep.backends.cpu import launches
from dtypesweep.backends.cpu.compiled import CompiledBackend
from dtypesweep.backends.cpu.host import HostBackend
from dtypesweep.formats.codec import ArraySource, Encoder
from dtypesweep.formats.digest import hash_matrix
from dtypesweep.formats.registry import DTYPES
from dtypesweep.formats.storage import Storage
from dtypesweep.verify.operators import OPERATORS
from tests.helpers import python
from tests.hybrids import save_hybrid

SHARES = 4


@pytest.fixture
def compiled():
    with CompiledBackend() as backend:
        yield backend


def passed_ops(cli, *options):
    run = cli("check", "--kernels", "compiled", "--iterations", 1, "--format", "json", *options)
    assert [row for row in run.json["results"] if row["status"] != "pass"] == []
    return {row["op"] for row in run.json["results"]}


def test_every_operator_passes_check(cli):
    assert passed_ops(cli, "--dtype", "int4") == {k for k, v in OPERATORS.items() if v.is_compiled}


@pytest.mark.parametrize("share", range(SHARES))
def test_every_dtype_decodes_encodes_and_multiplies(cli, share):
    """The experts and the step reach both linear kernels. test_rebuilds.py has all of `check`."""
    names = ",".join(dtype.name for dtype in DTYPES[share::SHARES])
    assert len(passed_ops(cli, "--dtype", names, "--op", "decode,encode,experts,step")) == 4


def awkward_weights(columns):
    """Has zeros of both signs, ties, rows of one sign, and scales that underflow or saturate."""
    random = np.random.default_rng(0)
    normal, chance = random.standard_normal((2, columns)), random.random((2, columns))
    rows = [normal * size for size in (0, 1e-41, 1e-9, 1e-6, 0.02, 3e4)]
    rows += [normal * (chance < 0.03), abs(normal) * (chance < 0.5), -abs(normal) - 3]
    rows += [np.rint(normal * 2), np.sign(normal), np.full((1, columns), 0.3)]
    return np.vstack([*rows, random.standard_t(2, (8, columns)).astype("f2")])


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in DTYPES if dtype.bits <= 16], ids=lambda d: d.name
)
@pytest.mark.parametrize(
    ("scale", "fit", "columns"), [("channel", "mse", 300), ("tensor", "absmax", 77)]
)
def test_encoding_gives_numpys_bits(compiled, dtype, scale, fit, columns):
    source = ArraySource(awkward_weights(columns + -columns % dtype.scaling.block))
    storage = Storage.of(dtype, scale, fit)
    with warnings.catch_warnings(action="ignore"):
        expected, matrix = Encoder(source, storage).encode(), compiled.pack(source, storage)
    assert compiled.hash_matrix(matrix) == hash_matrix(matrix.encoded()) == hash_matrix(expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NumPy's einsum adds otherwise there")
def test_near_ties_between_scales_fall_as_in_numpy(compiled):
    """In one bit, the last two refinements of a scale are often a last place apart."""
    weights = np.random.default_rng(0).standard_normal((1024, 1003), np.float32)
    source = ArraySource((weights.view("u4") & 0xFFFF0000).view("f4"))
    storage = Storage.of("binary", "group:128", "mse")
    assert np.array_equal(
        compiled.encode(source, storage).scales, Encoder(source, storage).encode().scales
    )


def test_a_forked_child_has_helpers_of_its_own():
    script = """
import os, threading, numpy as np
from dtypesweep.backends.cpu.compiled import CompiledBackend
backend, x = CompiledBackend(), np.ones((1024, 1024), "f4")
backend.launcher.threads = 2
for _ in range(20):
    backend.scale_add(x, 1, None, x)
if os.fork() == 0:
    backend.scale_add(x, 2, None, x)
    print(x.min(), threading.active_count(), flush=True)
    os._exit(0)
os.wait()"""
    assert python("-c", script).out == "2.0 2\n"


@pytest.mark.parametrize("name", ["jamba", "granite-experts"])
@pytest.mark.parametrize("tokens", [1, 150])
def test_results_do_not_depend_on_the_threads(monkeypatch, tmp_path, name, tokens):
    model, results = build_model(save_hybrid(name, tmp_path), "int4"), set()
    monkeypatch.setattr(launches, "_THREAD_COST", 1)
    monkeypatch.setattr(launches, "_SHARE_COST", 1)
    for threads in 1, 2, 7:
        monkeypatch.setattr(launches, "core_count", lambda threads=threads: threads)
        with mount(model, kernels="compiled") as mounted:
            results.add(mounted.forward([np.arange(tokens) % 50]).tobytes())
    assert len(results) == 1


def test_a_recording_keeps_the_order_of_kernels_and_numpy(compiled):
    x, y = compiled.upload(np.ones(3, "f4")), compiled.empty(1, 3)

    def work():
        compiled.scale_add(x, 2, None, y)
        compiled.scale_add(y, 3, y, y)
        compiled.copy(y, x)
        compiled.scale_add(x, 1, y, x)

    recording = compiled.record(work)
    x.fill(1)
    recording.replay()
    recording.replay()
    assert x.tolist() == [[256] * 3]


@pytest.mark.parametrize("recorded_bytes", [0, 1 << 26])
def test_decoding_with_experts_replays(cli, monkeypatch, tmp_path, recorded_bytes):
    monkeypatch.setattr(HostBackend, "flush_bytes", 1 << 16)
    monkeypatch.setattr(launches, "_RECORDED_BYTES", recorded_bytes)
    model = save_hybrid("granite-experts", tmp_path)
    run = cli("bench", "--model", model, "--dtype", "int4", "--seq-len", 8, "--backend", "cpu")
    assert (run.code, run.out.count(" PASS\n"), "compiled kernels" in run.out) == (0, 2, True)
