"""Results against those of other implementations (tests/data/README.md)."""

import json

import numpy as np
import pytest

from dtypesweep import build_model, mount, sweep
from dtypesweep.spec.smoke import smoke_input
from tests.helpers import CHECKPOINTS, DATA, MAMBA, TEXT, expected


@pytest.mark.parametrize("row", expected("smoke"), ids=lambda row: row["dtype"])
def test_smoke_output(backend, row):
    with mount(build_model("smoke", row["dtype"]), backend=backend) as mounted:
        output = mounted.forward(smoke_input(1, 3, 8, None))
    assert np.linalg.norm(output.ravel() - row["output"]) <= 1e-5 * np.linalg.norm(row["output"])


def test_smoke_sweep_is_as_pinned(backend):
    pinned = json.loads((DATA / "reports" / "schema-1-smoke.json").read_text())["results"]
    rows = sweep(backend=backend).results
    assert [row.weights_digest for row in rows] == [row["weights_digest"] for row in pinned]
    for row, known in zip(rows, expected("smoke"), strict=True):
        assert (row.dtype, row.bits, row.status) == (known["dtype"], known["bits"], "pass")
        assert row.checksum == pytest.approx(known["checksum"], abs=1e-5 * known["sum_abs"])


# The original format differs only in how it is read, which one scale shows.
@pytest.mark.parametrize(
    ("name", "scale"),
    [
        (name, scale)
        for name in CHECKPOINTS
        for scale in ("tensor", "channel", "group:128")
        if name != "mamba-original" or scale == "group:128"
    ],
)
def test_checkpoint_metrics(backend, name, scale):
    known = expected(name)
    # Verifying is most of the CPU's time, and has tests of its own.
    verify, status = ("off", "unverified") if backend == "cpu" else ("full", "pass")
    report = sweep(model=CHECKPOINTS[name], text=TEXT, scale=scale, backend=backend, verify=verify)
    assert report.master_perplexity == pytest.approx(known["perplexity"], rel=1e-5)
    assert len(report.results) == 34
    for row in report.results:
        figures = known["scales"][scale][row.dtype]
        assert (row.status, row.shape) == (status, (known["windows"], 128, 512)), row.message
        assert row.perplexity == pytest.approx(figures["perplexity"], rel=1e-3), row.dtype
        assert abs(row.kl - figures["kl"]) <= 0.01 * figures["kl"] + 1e-7, row.dtype
        assert row.top1 == pytest.approx(figures["top1"], abs=0.005), row.dtype


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_logits(backend, name):
    known = expected(name)
    with mount(build_model(CHECKPOINTS[name]), backend=backend) as mounted:
        logits = mounted.forward([known["first_tokens"]])
    np.testing.assert_allclose(logits[0, 15, :32], known["logits_at_token_15"], atol=1e-4)


def test_mse_rescues_ternary(backend):
    report = sweep("ternary", model=MAMBA, text=TEXT, fit="mse", backend=backend)
    unfitted = expected("mamba")["scales"]["group:128"]["ternary"]["perplexity"]
    assert report.ok
    assert report.results[0].perplexity < 2 * report.master_perplexity < unfitted / 5


def test_seeded_weights_are_as_pinned(backend):
    rows = sweep("int4,float32", seed=7, d_model=48, backend=backend).results
    assert [row.weights_digest for row in rows] == ["b72eda3ba60a4677", "53996642c1ea857b"]
