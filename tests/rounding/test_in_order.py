"""Rounding in order, with each matrix corrected for the errors before it."""

from contextlib import nullcontext

import numpy as np
import pytest

from dtypesweep import quantize, sweep
from dtypesweep.backends.select import open_named
from dtypesweep.formats.codec import ArraySource
from dtypesweep.inputs.calibration import windows_wanted
from dtypesweep.models.input_tap import InputTap
from dtypesweep.models.language import LanguageModel, Schedule, Watcher, hidden_passes
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.correction import Correction, ErrorSums
from dtypesweep.rounding.hessians import Gatherer
from dtypesweep.rounding.in_order import InOrder
from dtypesweep.rounding.saved_work import SavedMatrices, SavedWork
from dtypesweep.rounding.streams import HostStream, Stream
from dtypesweep.spec.types import PRESETS
from tests.helpers import MAMBA, TEXT, workload_of
from tests.hybrids import save_hybrid
from tests.rounding.test_gptq import correlated_inputs, curvature_of, opened  # noqa: F401


def corrected(backend, weights, x, errors, is_of_outputs):
    sums = ErrorSums(backend, x.shape[1], errors.shape[1])
    sums.add(backend.upload(x), backend.upload(np.float32(errors)))
    correction = Correction(backend, sums, curvature_of(backend, x), is_of_outputs)
    return correction.of(ArraySource(weights)).read(slice(0, len(weights)))


@pytest.mark.parametrize("is_of_outputs", [True, False])
def test_errors_that_the_inputs_explain_are_undone_by_least_squares(opened, is_of_outputs):  # noqa: F811
    random, x = np.random.default_rng(1), np.tile(correlated_inputs(600)[:1024], (2, 1))
    weights = random.standard_normal((21, 600))
    errors = x @ random.standard_normal((600, 21 if is_of_outputs else 600)) / 100
    hessian = np.float64(x.T @ x)
    damped = hessian + 0.03 * hessian.diagonal().mean() * np.eye(600)
    in_outputs = errors if is_of_outputs else errors @ weights.T
    expected = np.linalg.solve(damped, x.T @ in_outputs).T
    change = corrected(opened, weights, x, errors, is_of_outputs) - weights
    # Matrix cores sum bfloat16 products.
    tolerance = 0.05 if opened.kernels == "matrix" else 1e-3
    assert np.linalg.norm(change - expected) < tolerance * np.linalg.norm(expected)


def test_errors_that_are_only_chance_change_next_to_nothing(opened):  # noqa: F811
    random, x = np.random.default_rng(1), correlated_inputs(200)
    weights, errors = np.zeros((50, 200)), random.standard_normal((len(x), 50))
    unshrunk = np.linalg.lstsq(x, errors, rcond=1e-2)[0]
    change = corrected(opened, weights, x, errors, is_of_outputs=True)
    assert np.linalg.norm(x @ change.T) < 0.1 * np.linalg.norm(x @ unshrunk)


def inputs_of_each_matrix(backend, model, tokens):
    class Recorder(Watcher, InputTap):
        def layer(self, index, chunk, x):
            return nullcontext(self.operators)

        def add(self, name, x):
            found[name] = x.copy()

    found, weights = {}, MountedWeights(backend, model)
    recorder = Recorder(backend)
    InputTap.__init__(recorder, weights)
    schedule = Schedule.of(backend, model.master.architecture, *tokens.shape, None)
    next(hidden_passes(LanguageModel(weights, recorder), schedule, tokens))
    return found


@pytest.mark.parametrize("name", ["jamba", "falcon-tied", "qwen-next", "nemotron-latent"])
@pytest.mark.parametrize("spare_bytes", [0, 1 << 30])
def test_each_matrix_is_fitted_on_the_inputs_that_the_finished_model_gives_it(
    name, spare_bytes, tmp_path, monkeypatch
):
    workload, fitted_on = workload_of(save_hybrid(name, tmp_path), fit="gptq"), {}
    master, add = workload.master, Gatherer.add

    def noting(gatherer, place, x):
        fitted_on.update({names[place]: x.copy() for names in gatherer._takers})
        add(gatherer, place, x)

    monkeypatch.setattr(Gatherer, "add", noting)
    monkeypatch.setattr("dtypesweep.rounding.retries._MOST_TRIES", 1)
    with open_named("cpu") as backend:
        backend.spare_bytes, calibrator = spare_bytes, Calibrator(backend, workload)
        calibrator.inputs = tokens = np.arange(256, dtype="i4").reshape(4, 64)
        saved = SavedMatrices(SavedWork(tmp_path / "work", None), None)
        model = calibrator.round_in_order(workload.recipe.model("int3"), saved)
        masters, finished = (
            inputs_of_each_matrix(backend, each, tokens)
            for each in (StoredModel.nearly_unrounded(master), model)
        )
    assert len(finished) > 10
    for name, x in finished.items():
        is_of_experts = master.spec(name).expert is not None or "latent" in name
        expected = masters.get(name) if is_of_experts else x
        if expected is not None:
            np.testing.assert_allclose(fitted_on[name], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["falcon-tied", "qwen-next"])
def test_streams_that_wait_on_the_host_give_the_same_matrices(name, backend, tmp_path, monkeypatch):
    workload = workload_of(save_hybrid(name, tmp_path), fit="gptq")
    monkeypatch.setattr("dtypesweep.rounding.retries._MOST_TRIES", 1)

    def codes(kind):
        monkeypatch.setattr("dtypesweep.rounding.in_order.Stream", kind)
        with open_named(backend) as device:
            device.chunk_tokens, calibrator = 128, Calibrator(device, workload)
            calibrator.inputs = np.arange(256, dtype="i4").reshape(4, 64)
            saved = SavedMatrices(SavedWork(tmp_path / kind.__name__, None), None)
            model = calibrator.round_in_order(workload.recipe.model("int3"), saved)
        return {k: model.matrix(k).rounded.packed.tobytes() for k in model.needing_calibration}

    assert len(on_the_backend := codes(Stream)) > 10
    assert codes(HostStream) == on_the_backend


@pytest.mark.parametrize(("name", "streams"), [("falcon-tied", 4), ("jamba", 2)])
def test_kept_inputs_take_only_what_the_streams_leave(name, streams, tmp_path):
    model = StoredModel.unrounded(workload_of(save_hybrid(name, tmp_path)).master)
    widest = max(model.master.tensors[k].shape[1] for k in model.master.matrices)
    tokens, kept = np.zeros((2, 64), "i4"), []
    enough = 4 * tokens.size * (streams * model.master.architecture.width + widest)
    with open_named("cpu") as backend:
        for backend.spare_bytes in enough - 1, enough:
            kept.append(InOrder(backend, model, tokens, (), None)._new_room().shape[1])
    assert kept[0] < kept[1] == widest


def test_a_file_beats_the_sweeps_gptq_on_the_same_text(backend, tmp_path, monkeypatch):
    monkeypatch.setattr("dtypesweep.rounding.retries._MOST_TRIES", 1)
    options = {"text": TEXT, "dtype": "q4_0", "backend": backend, "activations": "float32"}
    report = quantize(
        MAMBA, tmp_path / "m.gguf", calibration_tokens=16384, rescale=False, **options
    )
    (swept,) = sweep(model=MAMBA, fit="gptq", **options).results
    assert report.settings["calibration_tokens"] == 16384
    assert report.results[0].kl < 0.93 * swept.kl


def test_only_a_small_model_takes_more_tokens_to_carry_errors():
    small, large = workload_of(MAMBA).master.architecture, PRESETS["mamba-130m"]
    tokens = [128 * windows_wanted(m, carries) for m in (small, large) for carries in (False, True)]
    assert tokens == [16384, 65536, 16384, 16384]
