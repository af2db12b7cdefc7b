"""A wrong backend must be seen to fail, wherever it is wrong."""

from dataclasses import replace

import numpy as np
import pytest

from dtypesweep import BackendError, sweep
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.select import open_named
from dtypesweep.formats.codec import ArraySource
from dtypesweep.verify import sample
from tests.helpers import CHECKPOINTS, MAMBA, TEXT


@pytest.fixture(params=["whole", "sampled"])
def extent(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(sample, "_CHEAP_WORK", 0)


def one_row(model, backend="cpu", **options):
    options = {"text": TEXT, "max_tokens": 64, "seq_len": 32} | options if model != "smoke" else {}
    return sweep("int8", model=model, backend=backend, **options).results[0]


def corrupt_matrix(monkeypatch, backend, kind, dtype="int8"):
    with open_named(backend) as opened:
        backend_type = type(opened)
    pack = backend_type.pack

    def wrong(self, source, storage):
        if kind in source.name and storage.dtype.name == dtype:
            source = ArraySource(source.read(slice(None)) * np.float32(1.0001))
        return pack(self, source, storage)

    monkeypatch.setattr(backend_type, "pack", wrong)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_right_backend_passes(backend, name, extent):
    row = one_row(CHECKPOINTS[name], backend)
    assert row.status == "pass"
    assert 0 < row.kernel_error < 1e-5


@pytest.mark.parametrize(
    "kind", ["embeddings", "in_proj", "x_proj", "dt_proj", "out_proj", "lm_head"]
)
def test_each_kind_of_matrix_is_seen_when_wrong(backend, monkeypatch, kind, extent):
    corrupt_matrix(monkeypatch, backend, kind)
    row = one_row(CHECKPOINTS["falcon-mamba"], backend)
    assert row.status == "fail"
    assert kind in row.message


@pytest.mark.parametrize("kind", ["in_proj", "out_proj"])
def test_smoke_sees_a_wrong_matrix(backend, monkeypatch, kind):
    corrupt_matrix(monkeypatch, backend, kind)
    assert one_row("smoke", backend).status == "fail"


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
@pytest.mark.parametrize(("op", "out"), [("rmsnorm", 2), ("conv", 4), ("scan", 1)])
@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_each_operator_is_seen_when_wrong(monkeypatch, name, op, out, factor, extent):
    right = getattr(CpuBackend, op)

    def wrong(self, *arguments):
        right(self, *arguments)
        arguments[out][:] *= factor

    monkeypatch.setattr(CpuBackend, op, wrong)
    with np.errstate(all="ignore"):
        row = one_row(CHECKPOINTS[name])
    assert row.status == "fail"
    assert row.message.startswith(op)


@pytest.mark.parametrize(
    ("op", "title"),
    [("linear_and_conv", "linear and convolution"), ("linear_and_scan", "linear and scan")],
)
@pytest.mark.parametrize("part", ["", " state"])
def test_a_fused_operator_is_seen_when_only_the_whole_is_wrong(monkeypatch, op, title, part):
    right = getattr(CpuBackend, op)

    def wrong(self, *arguments):
        right(self, *arguments)
        *_, step, out = arguments
        (step.state if part else out)[:] *= 1.001

    monkeypatch.setattr(CpuBackend, op, wrong)
    row = sweep("int8", model=MAMBA, backend="cpu", seq_len=1, batch=2).results[0]
    assert row.status == "fail"
    assert row.message.startswith(title + part)


def test_a_skip_term_does_not_hide_the_recurrence(monkeypatch, extent):
    scan = CpuBackend.scan
    monkeypatch.setattr(CpuBackend, "scan", lambda s, x, o: scan(s, replace(x, c=x.c * 1.0002), o))
    assert one_row(MAMBA).message.startswith("scan")


@pytest.mark.parametrize(("model", "kind"), [(MAMBA, "x_proj"), ("smoke", "in_proj")])
def test_a_wrong_master_fails_the_row(backend, monkeypatch, model, kind):
    corrupt_matrix(monkeypatch, backend, kind, "float32")
    row = one_row(model, backend)
    assert row.status == "fail"
    assert row.message.startswith("with the master weights")


def test_a_state_that_is_not_zeroed_is_seen(monkeypatch, extent):
    monkeypatch.setattr(CpuBackend, "zero", lambda self, tensor: tensor.fill(1e-3))
    assert one_row(MAMBA).message.startswith("zeroed state")


def test_a_wrong_upload_is_seen(monkeypatch, extent):
    upload = CpuBackend.upload
    monkeypatch.setattr(CpuBackend, "upload", lambda s, a: upload(s, a + (a.shape == (256, 16))))
    assert "A_log" in one_row(MAMBA).message


def test_wrong_metrics_are_seen(monkeypatch):
    score = CpuBackend.score
    monkeypatch.setattr(CpuBackend, "score", lambda s, y, m, t: score(s, y, m, t[::-1]))
    assert one_row(MAMBA).message.startswith("metric nll")


def test_coverage_is_reported(monkeypatch):
    monkeypatch.setattr(sample, "_CHEAP_WORK", 0)
    sampled, full = (one_row(MAMBA, verify=mode).verified for mode in ("sample", "full"))
    assert (sampled.tokens, sampled.of_tokens, sampled.matrix_rows) == (24, 64, 512)
    assert (full.layers, full.tokens, full.matrix_rows) == (3, 64, None)


def test_off_never_passes():
    row = one_row(MAMBA, verify="off")
    assert (row.status, row.kernel_error, row.verified) == ("unverified", None, None)


def test_one_failure_does_not_stop_the_others(monkeypatch, cli):
    pack = CpuBackend.pack

    def failing(self, source, storage):
        if storage.dtype.name == "int4":
            raise BackendError("no memory left")
        return pack(self, source, storage)

    monkeypatch.setattr(CpuBackend, "pack", failing)
    run = cli("--backend", "cpu", "--dtype", "int4,int8", "--format", "json")
    first, second = run.json["results"]
    assert (run.code, first["status"], first["message"]) == (1, "error", "no memory left")
    assert (first["checksum"], second["status"]) == (None, "pass")
