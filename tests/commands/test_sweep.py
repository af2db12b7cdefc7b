import tracemalloc

import numpy as np
import pytest

from dtypesweep import build_model, mount, sweep
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.cpu.compiled import CompiledBackend
from dtypesweep.backends.gpu.backend import GpuBackend
from dtypesweep.measure import language_evaluator
from dtypesweep.models import language
from dtypesweep.spec.types import PRESETS, mamba
from tests.helpers import CHECKPOINTS, MAMBA, TEXT, workload_of


def int4(model=MAMBA, **options):
    options = {"text": TEXT, "max_tokens": 200, "seq_len": 40, "backend": "cpu"} | options
    return sweep("int4", model=model, **options).results[0]


def assert_alike(first, second):
    assert (first.status, first.weights_digest) == (second.status, second.weights_digest)
    assert first.status == "pass"
    assert first.perplexity == pytest.approx(second.perplexity, rel=1e-5)
    assert first.probes == pytest.approx(second.probes, abs=1e-5 * first.output_norm)


@pytest.mark.parametrize("batch", [1, 2, 99])
def test_batch_never_changes_what_is_scored(backend, batch):
    assert_alike(int4(backend=backend), int4(backend=backend, batch=batch))


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
@pytest.mark.parametrize("chunk_tokens", [1, 13, 39])
def test_state_is_carried_across_chunks_and_passes(backend, monkeypatch, name, chunk_tokens):
    whole = int4(CHECKPOINTS[name], backend=backend, max_tokens=80)
    for kind in CpuBackend, GpuBackend:
        monkeypatch.setattr(kind, "chunk_tokens", chunk_tokens)
        monkeypatch.setattr(kind, "logit_elements", 5 * 512)
    for module in language, language_evaluator:
        monkeypatch.setattr(module, "PASS_ELEMENTS", 30 * 128)
    assert_alike(whole, int4(CHECKPOINTS[name], backend=backend, max_tokens=80))


def test_metrics_follow_their_definitions():
    tokens = workload_of(MAMBA, text=TEXT, max_tokens=200, seq_len=40).inputs
    logits = {}
    for dtype in "float32", "int4":
        with mount(build_model(MAMBA, dtype), "cpu") as mounted:
            logits[dtype] = mounted.forward(tokens).astype("f8")
    log_p, log_q = (
        (y - np.logaddexp.reduce(y, -1, keepdims=True))[:, :-1] for y in logits.values()
    )
    token_kl = (np.exp(log_p) * (log_p - log_q)).sum(-1)
    kl = token_kl.mean(1)
    nll = -np.take_along_axis(log_q, tokens[:, 1:, None], -1).mean((1, 2))
    row, y = int4(), logits["int4"]
    found = row.kl, row.kl_stderr, row.perplexity, row.perplexity_stderr
    spread = kl.std(ddof=1) / 5**0.5, np.exp(nll.mean()) * nll.std(ddof=1) / 5**0.5
    assert found == pytest.approx((kl.mean(), spread[0], np.exp(nll.mean()), spread[1]))
    assert (row.kl_p99, row.kl_max) == pytest.approx(np.percentile(token_kl, [99, 100]))
    assert (row.checksum, row.output_norm) == pytest.approx((y.sum(), np.linalg.norm(y)))
    gap = np.linalg.norm(y - logits["float32"]) / np.linalg.norm(logits["float32"])
    assert row.format_error == pytest.approx(gap)


def test_random_tokens_have_no_perplexity():
    row = int4(text=None, max_tokens=None, batch=2)
    assert (row.shape, row.perplexity) == ((2, 40, 512), None)
    assert row.kl > 0
    assert int4(text=None, max_tokens=None, seq_len=1).kl is None


def test_the_master_runs_once_and_layers_are_held_one_at_a_time(monkeypatch):
    monkeypatch.setitem(PRESETS, "deep", mamba.preset(256, 24, 64))
    monkeypatch.setattr("dtypesweep.spec.drawn._KEPT_PARAMETERS", 0)
    scans, scan = [], CompiledBackend.scan
    monkeypatch.setattr(CompiledBackend, "scan", lambda *a: scans.append(scan(*a)))
    tracemalloc.start()
    report = sweep("complex128,int4,fp4", model="deep", seq_len=4, backend="cpu", verify="off")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(scans) == 24 * (1 + 3)
    assert peak < report.results[0].model_bytes / 8


def test_set_holds_matrices_in_another_dtype():
    plain, held = int4(), int4(overrides={"*.dt_proj": "float32"})
    assert held.weight_bytes - plain.weight_bytes == 3 * (256 * 8 * 4 - (256 * 4 + 256 * 4))
    assert held.weights_digest != plain.weights_digest
    assert int4(overrides={"*": "float32"}).kl == 0
    assert int4(overrides=[("*", "float32"), ("layers.1.*", "int2")]).kl > 0
