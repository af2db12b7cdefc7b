import json
import multiprocessing
import os
from functools import partial

import numpy as np
import pytest

from dtypesweep import DtypesweepWarning, InputError, build_model, decode, encode, mount, sweep
from dtypesweep.backends.base import Backend
from dtypesweep.backends.select import open_named
from dtypesweep.checkpoints.load import load_master
from dtypesweep.formats.codec import ArraySource, Encoder
from dtypesweep.formats.registry import DTYPES
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import Calibration
from dtypesweep.reference.operators import rmsnorm
from dtypesweep.rounding.gptq import Curvature, round_compensated
from dtypesweep.rounding.hessians import hessians_by_layer
from dtypesweep.rounding.progress import no_progress
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.saved_work import NoSavedWork
from dtypesweep.rounding.workers import in_workers, worker_count
from dtypesweep.verify.expected import reference_decode
from tests.helpers import CHECKPOINTS, MAMBA, TEXT

pytestmark = pytest.mark.usefixtures("brief_calibration")

COMPENSATED = [dtype.name for dtype in DTYPES if Storage.of(dtype, fit="gptq").fit == "gptq"]
SHORT = {"model": MAMBA, "text": TEXT, "max_tokens": 512}


def correlated_inputs(columns):
    random = np.random.default_rng(0)
    mixing = random.standard_normal((columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.7
    x = np.float32(random.standard_normal((2048, columns)) @ mixing)
    x[:, 3] = 0  # an input that calibration never reaches
    return x


def test_the_factor_rebuilds_the_hessian():
    x = correlated_inputs(600)
    curvature = Curvature.of(x.T @ x)
    feedback, order = curvature.feedback, curvature.order
    rebuilt = feedback.T @ (curvature.compensated_cost[order, None] * feedback)
    np.testing.assert_allclose(
        rebuilt, curvature.coupling * curvature.plain_cost[order, None], atol=1e-4
    )
    np.testing.assert_array_equal(np.triu(feedback), np.eye(600))


def textbook_gptq(weights, hessian, steps):
    """Algorithm 1 of arXiv 2210.17323, a column at a time, from the largest diagonal down."""
    order = np.argsort(-hessian.diagonal(), kind="stable")
    damped = hessian + 0.03 * hessian.diagonal().mean() * np.eye(len(hessian))
    upper = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T
    left, rounded = weights[:, order], np.empty_like(weights)
    for i, column in enumerate(order):
        rounded[:, column] = np.clip(np.rint(left[:, i] / steps), -7, 7) * steps
        left[:, i:] -= np.outer((left[:, i] - rounded[:, column]) / upper[i, i], upper[i, i:])
    return rounded


def test_the_first_pass_is_textbook_gptq(monkeypatch):
    monkeypatch.setattr("dtypesweep.rounding.gptq._REFINEMENTS", 0)
    x, weights = correlated_inputs(300), np.random.default_rng(1).standard_normal((40, 300))
    ours = round_compensated(
        Backend.encode,
        ArraySource(weights),
        Storage.of("int4", "channel", "gptq"),
        Curvature.of(x.T @ x),
    )
    theirs = textbook_gptq(weights, np.float64(x.T @ x), ours.scales[:, 0])
    # In float32 a near-tie can fall the other way, and the rest of its row then differs too.
    assert np.isclose(decode(ours), theirs, atol=1e-5).all(1).mean() >= 0.9


@pytest.mark.parametrize("name", COMPENSATED)
@pytest.mark.parametrize("scale", ["tensor", "group:48"])
def test_every_scaled_dtype_gains_on_its_outputs(name, scale):
    x, weights = correlated_inputs(256), np.random.default_rng(1).standard_normal((24, 256))
    weights[7] = 0
    source, storage = ArraySource(weights), Storage.of(name, scale, "gptq")
    compensated = round_compensated(Backend.encode, source, storage, Curvature.of(x.T @ x))
    plain = Encoder(source, Storage.of(name, scale, "mse")).encode()
    ours, theirs = (
        np.square(x @ (decode(each) - weights).T).sum() for each in (compensated, plain)
    )
    assert ours < 0.7 * theirs
    assert compensated.nbytes == plain.nbytes
    np.testing.assert_array_equal(decode(compensated), reference_decode(compensated))
    assert storage.scale == "tensor" or not decode(compensated)[7].any()


def test_hessians_are_of_each_matrixs_own_inputs(backend):
    master, tokens = (
        load_master(CHECKPOINTS["falcon-mamba"]),
        np.arange(40, dtype="i4").reshape(4, 10),
    )
    with open_named(backend) as opened:
        hessians = dict(hessians_by_layer(opened, master, tokens))
    assert [*hessians] == master.matrices[1:]
    embedded = master.tensors["backbone.embeddings.weight"].read(slice(0, 40))
    x = rmsnorm(embedded, master.tensors["backbone.layers.0.norm.weight"].read(), 1e-5)
    np.testing.assert_allclose(hessians[master.matrices[1]], x.T @ x, atol=1e-3)


def test_sampled_text_follows_the_model_and_the_seed(backend):
    master = load_master(MAMBA)
    with open_named(backend) as opened:
        first, again, other = (
            sample_text(
                opened,
                master,
                Calibration(None, seed),
                "test",
                (16, 48),
                no_progress,
                NoSavedWork(),
            )
            for seed in (1, 1, 2)
        )
    np.testing.assert_array_equal(first, again)
    assert (first != other).mean() > 0.8
    with mount(build_model(MAMBA), "cpu") as mounted:
        logits = mounted.forward(first)[:, :-1].astype("f8")
    log_p = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    surprise = -np.take_along_axis(log_p, first[:, 1:, None], -1).mean()
    assert surprise == pytest.approx(-(np.exp(log_p) * log_p).sum(-1).mean(), rel=0.07)


def test_a_sweep_gains_and_is_verified(backend):
    dtypes = "uint3,q4_k,float16"
    calibrated, plain = (
        sweep(dtypes, fit=fit, backend=backend, **SHORT) for fit in ("gptq", "mse")
    )
    assert (calibrated.ok, calibrated.settings["calibration"]) == (True, "seed:0")
    gains = [a.kl / b.kl for a, b in zip(calibrated.results, plain.results, strict=True)]
    assert max(gains[:2]) < 0.95
    assert gains[2] == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ("--dtype", "all,nvfp4"),
        ("sensitivity", "--model", MAMBA, "--seq-len", 8),
        ("bench", "--model", MAMBA, "--seq-len", 8, "--dtype", "int4", "--repeats", 1),
    ],
)
def test_every_command_takes_it(backend, cli, monkeypatch, arguments):
    monkeypatch.setattr("dtypesweep.backends.cpu.host.HostBackend.flush_bytes", 1 << 16)
    run = cli(*arguments, "--fit", "gptq", "--backend", backend, "--format", "json")
    assert {row["status"] for row in run.json["results"]} == {"pass"}


def test_a_mounted_model_is_calibrated_and_an_array_cannot_be():
    outputs = []
    for options in {"fit": "mse"}, {"fit": "gptq", "calibration": TEXT}:
        with mount(build_model(MAMBA, "int3", **options), "cpu") as mounted:
            outputs.append(mounted.forward([[1, 2, 3]]))
    assert 0 < np.linalg.norm(outputs[0] - outputs[1]) < 0.5 * np.linalg.norm(outputs[0])
    with pytest.raises(InputError, match="a model's inputs"):
        encode([1.0], "int4", fit="gptq")


def test_what_is_scored_is_never_calibrated_on(tmp_path):
    (shifted := tmp_path / "shifted.txt").write_text(TEXT.read_text()[50:])
    with pytest.raises(InputError, match="is the text that is scored"):
        sweep("int4", model=MAMBA, text=TEXT, fit="gptq", calibration=shifted)
    with pytest.warns(DtypesweepWarning, match="also in the scored text"):
        report = sweep("int4", fit="gptq", calibration=shifted, backend="cpu", **SHORT)
    assert report.settings["calibration"].startswith("text:")


def test_compare_says_what_it_can_and_cannot_compare(cli, tmp_path):
    def compared(change):
        report = json.loads(first.read_text())
        change(report, report["results"][0])
        (second := tmp_path / "b.json").write_text(json.dumps(report))
        return cli("compare", first, second)

    first = tmp_path / "a.json"
    cli("--dtype", "int4,float16", "--fit", "gptq", "--backend", "cpu", "--output", first)
    assert "2 of 2 dtypes agree" in compared(lambda report, row: None).out
    rounded_apart = compared(lambda report, row: row.update(weights_digest="0", checksum=9))
    assert (rounded_apart.code, "SIMILAR (gptq gave other weights" in rounded_apart.out) == (
        0,
        True,
    )
    assert compared(lambda report, row: row.update(weights_digest="0", format_error=9)).code == 1
    assert compared(lambda report, row: report["results"][1].update(weights_digest="0")).code == 1
    compared(lambda report, row: report["settings"].update(calibration="seed:1")).assert_refused(
        "calibration"
    )


def test_workers_round_as_this_process_does(monkeypatch):
    options = {
        "model": CHECKPOINTS["falcon-mamba"],
        "fit": "gptq",
        "calibration": TEXT,
        "backend": "cpu",
    }
    (here,) = sweep("q4_1", **options).results
    monkeypatch.setattr("dtypesweep.rounding.calibrator.worker_count", lambda master: 2)
    earlier_children = set(multiprocessing.active_children())
    (there,) = sweep("q4_1", **options).results
    assert (there.status, there.kl) == ("pass", pytest.approx(here.kl, rel=0.05))
    assert set(multiprocessing.active_children()) <= earlier_children


def test_a_worker_that_is_killed_is_an_error():
    with pytest.raises(MemoryError, match="was killed"):
        list(in_workers([("matrix", partial(os._exit, 9), True)], 1))


@pytest.mark.parametrize(
    ("model", "cores", "workers"), [("mamba-130m", 8, 8), ("mamba-130m", 2, 0), (MAMBA, 8, 0)]
)
def test_workers_are_for_large_models_on_many_cores(monkeypatch, model, cores, workers):
    monkeypatch.setattr("dtypesweep.rounding.workers.core_count", lambda: cores)
    assert worker_count(load_master(model)) == workers
