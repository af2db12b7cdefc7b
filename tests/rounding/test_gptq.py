import json

import numpy as np
import pytest

from dtypesweep import DtypesweepWarning, InputError, build_model, decode, encode, mount, sweep
from dtypesweep.backends.calibration import Batch
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.select import open_named
from dtypesweep.checkpoints.load import load_master
from dtypesweep.formats.codec import ArraySource, Encoder
from dtypesweep.formats.registry import DTYPES
from dtypesweep.formats.storage import Storage
from dtypesweep.inputs.calibration import Calibration
from dtypesweep.models.blocks.layer import run_layer
from dtypesweep.models.blocks.parts import LayerState
from dtypesweep.models.input_tap import InputTap
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.reference.operators import rmsnorm
from dtypesweep.rounding.calibrator import Calibrator
from dtypesweep.rounding.curvature import Curvature
from dtypesweep.rounding.gptq import round_compensated
from dtypesweep.rounding.hessians import Gathering, gather_by_layer
from dtypesweep.rounding.progress import no_progress
from dtypesweep.rounding.retries import round_best_of
from dtypesweep.rounding.sampling import sample_text
from dtypesweep.rounding.saved_work import NoSavedWork
from dtypesweep.verify.expected import reference_decode
from tests.helpers import CHECKPOINTS, MAMBA, TEXT, workload_of
from tests.hybrids import HYBRIDS, SQUARED, save_hybrid, save_random

pytestmark = pytest.mark.usefixtures("brief_calibration")

COMPENSATED = [dtype.name for dtype in DTYPES if Storage.of(dtype, fit="gptq").fit == "gptq"]
SHORT = {"model": MAMBA, "text": TEXT, "max_tokens": 512}


def correlated_inputs(columns):
    random = np.random.default_rng(0)
    mixing = random.standard_normal((columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.7
    x = np.float32(random.standard_normal((2048, columns)) @ mixing)
    x[:, 3] = 0  # an input that calibration never reaches
    return x


@pytest.fixture(params=["portable", "compiled", pytest.param("gpu", marks=pytest.mark.gpu)])
def opened(request, gpu):
    with open_named(gpu if request.param == "gpu" else "cpu") as backend:
        yield backend if request.param == "gpu" else backend.with_kernels(request.param)


def curvature_of(backend, *inputs):
    hessians = np.array([x.T @ x for x in inputs])
    sums = Batch(backend.upload(np.vstack(hessians)), len(inputs))
    return Curvature.of(backend, sums, hessians.diagonal(0, 1, 2))


def compensated(backend, weights, storage, x):
    return round_compensated(backend, [ArraySource(weights)], storage, curvature_of(backend, x))[0]


def gathered(backend, master, tokens, names):
    """Gives each Hessian as it is used, and the size of each batch."""
    found, sizes = {}, []

    def use(hessians):
        sizes.append(hessians.sums.count)
        for takers in hessians.takers:
            for i, name in enumerate(takers):
                found[name] = backend.read(hessians.sums.member(i))
                np.fill_diagonal(found[name], hessians.diagonals[i])

    gather_by_layer(backend, master, tokens, Gathering(names, use))
    return found, sizes


def test_the_factor_rebuilds_the_hessian(opened):
    x = correlated_inputs(600)
    curvature, hessian = curvature_of(opened, x), np.float64(x.T @ x)
    upper, (order,) = np.triu(opened.read(curvature.factor.whole)), curvature.order
    damped = hessian / hessian.diagonal().mean() + 0.03 * np.eye(600)
    np.testing.assert_allclose(upper @ upper.T, damped[np.ix_(order, order)], atol=1e-4)
    np.testing.assert_array_equal(curvature.costs.compensated[0, order], upper.diagonal() ** 2)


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


def test_the_first_pass_is_textbook_gptq(opened, monkeypatch):
    monkeypatch.setattr("dtypesweep.rounding.gptq._REFINEMENTS", 0)
    monkeypatch.setattr("dtypesweep.rounding.gptq.STRETCH", 128)
    x, weights = correlated_inputs(300), np.random.default_rng(1).standard_normal((40, 300))
    ours = compensated(opened, weights, Storage.of("int4", "channel", "gptq"), x)
    theirs = textbook_gptq(weights, np.float64(x.T @ x), ours.scales[:, 0])
    # In float32 a near-tie can fall the other way, and the rest of its row then differs too.
    assert np.isclose(decode(ours), theirs, atol=1e-5).all(1).mean() >= 0.9


def test_a_refinement_rounds_each_column_to_the_best_given_the_others(opened, monkeypatch):
    monkeypatch.setattr("dtypesweep.rounding.gptq.STRETCH", 128)
    x, weights = correlated_inputs(200), np.random.default_rng(1).standard_normal((40, 200))
    storage, results = Storage.of("int4", "channel", "gptq"), []
    for refinements in 1, 2:
        monkeypatch.setattr("dtypesweep.rounding.gptq._REFINEMENTS", refinements)
        results.append(compensated(opened, weights, storage, x))
    hessian, steps, values = np.float64(x.T @ x), results[0].scales[:, 0], decode(results[0])
    hessian += 0.03 * hessian.diagonal().mean() * np.eye(200)
    for j in np.argsort(-hessian.diagonal(), kind="stable"):
        best = values[:, j] + (weights - values) @ hessian[j] / hessian[j, j]
        values[:, j] = np.clip(np.rint(best / steps), -7, 7) * steps
    assert not np.allclose(decode(results[0]), values)
    assert np.isclose(decode(results[1]), values, atol=1e-5).all(1).mean() >= 0.9


@pytest.mark.parametrize("name", ["q4_k", "uint3", "nvfp4", "iq2_xs"])
def test_a_batch_is_rounded_as_each_matrix_is_alone_and_in_any_blocks_of_rows(opened, name):
    x, random = correlated_inputs(256), np.random.default_rng(1)
    inputs, storage = [x, x[:300, ::-1].copy(), 0 * x], Storage.of(name, "tensor", "gptq")
    weights = [size * random.standard_normal((21, 256)) for size in (1, 3, 0.1)]
    alone = [compensated(opened, w, storage, x) for w, x in zip(weights, inputs, strict=True)]
    opened.rounding_bytes = 1
    curvature = curvature_of(opened, *inputs)
    together = round_compensated(opened, [*map(ArraySource, weights)], storage, curvature)
    for ours, theirs in zip(together, alone, strict=True):
        # BLAS's sums depend on how many rows it is given, and can tip a tie.
        least = 0.9 if opened.needs_blas else 1
        assert (decode(ours) == decode(theirs)).all(1).mean() >= least
    # With no inputs there is nothing to compensate.
    plain = Encoder(ArraySource(weights[2]), storage).encode()
    assert np.isclose(decode(together[2]), decode(plain), atol=1e-4).mean() > 0.97


@pytest.mark.parametrize("name", ["q4_k", "uint3", "nvfp4", "iq3_xxs"])
def test_more_tries_make_no_row_worse_and_most_better(opened, name):
    x, weights = correlated_inputs(256), np.random.default_rng(1).standard_normal((24, 256))
    hessian, storage = np.float64(x.T @ x), Storage.of(name, "group:32", "gptq")
    hessian += 0.03 * hessian.diagonal().mean() * np.eye(256)
    known = opened, [ArraySource(weights)], storage, curvature_of(opened, x)
    errors = (decode(round_best_of(tries, *known)[0]) - weights for tries in (1, 4))
    once, best = (np.vecdot(own @ hessian, own) for own in errors)
    assert (best <= once * (1 + 1e-5)).all()
    assert (best < once).mean() > 0.5


@pytest.mark.parametrize("name", COMPENSATED)
@pytest.mark.parametrize("scale", ["tensor", "group:48"])
def test_every_scaled_dtype_gains_on_its_outputs(name, scale):
    x, weights = correlated_inputs(256), np.random.default_rng(1).standard_normal((24, 256))
    weights[7] = 0
    source, storage = ArraySource(weights), Storage.of(name, scale, "gptq")
    rounded = compensated(CpuBackend(), weights, storage, x)
    plain = Encoder(source, Storage.of(name, scale, "mse")).encode()
    ours, theirs = (np.square(x @ (decode(each) - weights).T).sum() for each in (rounded, plain))
    assert ours < 0.7 * theirs
    assert rounded.nbytes == plain.nbytes
    np.testing.assert_array_equal(decode(rounded), reference_decode(rounded))
    assert storage.scale == "tensor" or not decode(rounded)[7].any()


@pytest.mark.parametrize(("size", "dtype"), [(1e-5, "float32"), (1, "float16"), (1e7, "float32")])
def test_calibration_takes_float16_only_where_that_holds_the_weights(size, dtype):
    master = load_master(MAMBA)
    master.tensors[name] = master.tensors[name := master.matrices[1]].scaled(size)
    assert StoredModel.nearly_unrounded(master).storages[name].dtype.name == dtype


def test_hessians_are_of_each_matrixs_own_inputs(backend):
    master, tokens = (
        load_master(CHECKPOINTS["falcon-mamba"]),
        np.arange(40, dtype="i4").reshape(4, 10),
    )
    with open_named(backend) as opened:
        hessians, _ = gathered(opened.with_kernels("portable"), master, tokens, master.matrices)
    assert [*hessians] == master.matrices[1:]
    embedded = master.tensors["backbone.embeddings.weight"].read(slice(0, 40)).astype("f2")
    x = rmsnorm(embedded, master.tensors["backbone.layers.0.norm.weight"].read(), 1e-5)
    np.testing.assert_allclose(hessians[master.matrices[1]], x.T @ x, atol=1e-3)


@pytest.mark.parametrize("hybrid", ["granite-experts", "jamba"])
def test_each_expert_gets_its_own_hessian_however_many_are_gathered_at_once(
    opened, hybrid, tmp_path
):
    master, tokens = (
        load_master(save_hybrid(hybrid, tmp_path)),
        np.arange(24, dtype="i4").reshape(2, 12),
    )
    together, sizes = gathered(opened, master, tokens, master.matrices)
    opened.rounding_bytes = 1
    some = [name for name in master.matrices if master.spec(name).expert in (1, 3)]
    for names in master.matrices, some:
        alone, ones = gathered(opened, master, tokens, names)
        assert max(ones) == 1 < max(sizes)
        assert {*alone} == {*names} & {*together}
        for name, hessian in alone.items():
            np.testing.assert_array_equal(hessian, together[name])
    assert len({together[name].tobytes() for name in some}) > len(some) // 2


@pytest.mark.parametrize("hybrid", HYBRIDS)
def test_matrices_that_are_said_to_share_inputs_do(hybrid, tmp_path):
    class Recorder(InputTap):
        def add(self, name, x):
            inputs[name] = x.copy()

    master, backend, inputs = load_master(save_hybrid(hybrid, tmp_path)), CpuBackend(), {}
    mounted = MountedWeights(backend, StoredModel.unrounded(master)).mount_all()
    x = np.random.default_rng(0).standard_normal((9, master.architecture.width), np.float32)
    for index, layer in enumerate(master.architecture.layers):
        (state := LayerState.empty(backend, layer, 1, 9)).reset(backend)
        run_layer(Recorder(mounted).operators, mounted, index, x, state)
    assert any(master.first_to_take(name) != name for name in inputs)
    for name, own in inputs.items():
        np.testing.assert_array_equal(own, inputs[master.first_to_take(name)])


def test_hessians_that_fit_are_gathered_once_and_round_the_same(opened, monkeypatch):
    passes, workload, results = [], workload_of(MAMBA, fit="gptq", calibration=TEXT), []

    def counted(*arguments):
        passes[-1] += 1
        gather_by_layer(*arguments)

    monkeypatch.setattr("dtypesweep.rounding.calibrator.gather_by_layer", counted)
    for opened.spare_bytes in 1 << 30, 1 << 10:
        passes.append(0)
        calibrator = Calibrator(opened, workload, keeps=True)
        *_, model = (calibrator.round(workload.recipe.model(name)) for name in ("int4", "int3"))
        results.append([model.matrix(k).rounded.packed.tobytes() for k in workload.master.matrices])
    assert (passes, results[0]) == ([1, 2], results[1])


def test_a_model_with_no_state_can_write_its_text(tmp_path):
    model = save_random({"model_type": "nemotron_h"}, [[{"mixer": SQUARED}]], tmp_path)
    assert sweep("int4", model=model, fit="gptq", backend="cpu").ok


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
