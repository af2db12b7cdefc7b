"""Both builds of llama.cpp give the perplexity and the KL that we report for our files."""

import re

import numpy as np
import pytest

from dtypesweep import quantize, sweep
from dtypesweep.backends.select import open_named
from dtypesweep.commands.sweep.subjects import sweep_subjects
from dtypesweep.spec.types import PRESETS, mamba
from tests.helpers import (
    CHECKPOINTS,
    MAMBA,
    MAMBA2_256,
    ROOT,
    TEXT,
    python,
    with_scaled_inputs,
    workload_of,
)
from tests.hybrids import HYBRIDS, save_hybrid
from tests.llama_cpp.programs import BUILDS, CURRENT

pytestmark = [
    pytest.mark.llama_cpp,
    pytest.mark.usefixtures("brief_calibration"),
    pytest.mark.filterwarnings("ignore:the master is no better than chance"),
]

BRIEFLY = {"text": TEXT, "max_tokens": 16, "backend": "cpu"}
SCORED = BRIEFLY | {"max_tokens": 16 * 128}


def assert_same_perplexity(model, path, tolerance):
    """Ours is of the second half of each window, which is all that llama.cpp scores."""
    workload = workload_of(model, text=TEXT, max_tokens=12 * 128)
    (subject,) = sweep_subjects(workload, [], {"llama.cpp": [path]}, "llama.cpp")
    with open_named("cpu") as backend:
        runner = workload.evaluator(backend, "off")
        runner.run_master()
        ours = np.exp(runner.run(subject.model).scores["nll"][:, 64:-1].mean())
    assert [build.perplexity(path) for build in BUILDS] == pytest.approx([ours] * 2, rel=tolerance)


@pytest.mark.parametrize("model", [*CHECKPOINTS.values(), MAMBA2_256], ids=lambda path: path.name)
def test_float32_and_a_mix_give_our_perplexity(tmp_path, model):
    whole = quantize(model, path := tmp_path / "m.gguf", dtype="float32", **BRIEFLY)
    assert whole.results[0].kl < 1e-7
    assert_same_perplexity(model, path, 1e-3)
    size = whole.file_bytes // (5 if model == MAMBA2_256 else 3)
    report = quantize(model, path, max_size=size, **BRIEFLY)
    assert_same_perplexity(model, path, 1e-2)
    for build in BUILDS:
        assert "It was" in build.run(
            "completion", *report.run_command[1:], "-t", 1, wanted="It was"
        )


def test_every_iq_type_gives_our_perplexity(tmp_path):
    types = "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"
    pinned = {f"layers.{index}": name for index, name in enumerate(types)}
    quantize(MAMBA2_256, path := tmp_path / "m.gguf", dtype="iq3_s", overrides=pinned, **BRIEFLY)
    assert_same_perplexity(MAMBA2_256, path, 1e-2)


@pytest.mark.parametrize("name", HYBRIDS)
def test_mixes_of_hybrids_give_our_perplexity(tmp_path, name):
    model, path = save_hybrid(name, tmp_path / "m"), tmp_path / "m.gguf"
    whole = quantize(model, path, dtype="float32", **BRIEFLY)
    assert quantize(model, path, max_size=whole.file_bytes // 4, **BRIEFLY).ok
    assert_same_perplexity(model, path, 1e-2)


@pytest.mark.parametrize(
    "dtype", ["q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q4_1", "mxfp4", "bf16"]
)
def test_each_kind_of_block(tmp_path, dtype):
    quantize(MAMBA2_256, tmp_path / "m.gguf", dtype=dtype, fit="absmax", **BRIEFLY)
    assert_same_perplexity(MAMBA2_256, tmp_path / "m.gguf", 1e-2)


def their_kls(model, path, builds=BUILDS):
    quantize(model, master := path.with_name("master.gguf"), dtype="float32", **BRIEFLY)
    return [build.kl(master, path) for build in builds]


def test_the_kl_counts_what_an_outlier_costs(tmp_path):
    model, path = with_scaled_inputs(tmp_path / "m", 100, channels=5), tmp_path / "m.gguf"
    (reported,) = quantize(model, path, dtype="q8_0", fit="absmax", **SCORED).results
    (unrounded,) = sweep(model=model, gguf=path, activations="float32", **SCORED).results
    assert their_kls(model, path) == pytest.approx([reported.kl] * 2, rel=0.25)
    assert unrounded.kl < reported.kl / 2


def test_a_budget_holds_with_an_outlier(tmp_path):
    model, path = with_scaled_inputs(tmp_path / "m", 100, channels=5), tmp_path / "m.gguf"
    (reported,) = quantize(model, path, max_kl=0.003, **SCORED).results
    assert reported.kl <= 0.003
    assert their_kls(model, path) == pytest.approx([reported.kl] * 2, rel=0.25)


@pytest.mark.hub
def test_the_kl_of_smollm2_in_q8_0(tmp_path):
    model, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "m.gguf"
    (reported,) = quantize(model, path, dtype="q8_0", fit="absmax", **SCORED).results
    assert their_kls(model, path, [CURRENT]) == pytest.approx([reported.kl], rel=0.25)


@pytest.mark.parametrize("factor", [2e4, 1e8, 1e-6])
def test_a_mix_runs_with_inputs_beyond_float16(tmp_path, factor):
    model, path = with_scaled_inputs(tmp_path / "m", factor), tmp_path / "m.gguf"
    report = quantize(model, path, max_size="450kB", **SCORED)
    assert report.results[0].kl < 0.05
    quantize(MAMBA, plain := tmp_path / "plain.gguf", dtype="float32", **BRIEFLY)
    for build in BUILDS:
        unscaled = build.perplexity(plain, chunks=2)
        assert build.perplexity(path, chunks=2, batch=1) == pytest.approx(unscaled, rel=0.05)


def test_a_file_that_llama_cpp_splits_is_scored_whole(tmp_path):
    model, path = save_hybrid("granite", tmp_path / "m"), tmp_path / "m.gguf"
    (whole,) = quantize(model, path, dtype="q8_0", fit="absmax", **BRIEFLY).results
    CURRENT.run("gguf-split", "--split-max-tensors", 9, path, tmp_path / "part")
    parts = sorted(tmp_path.glob("part-*"))
    rows = sweep(model=model, gguf=parts, **BRIEFLY).results
    assert [(row.kl, row.file_bytes) for row in rows] == [
        (whole.kl, sum(part.stat().st_size for part in parts))
    ] * 3


def test_a_file_that_we_split_runs(monkeypatch, tmp_path):
    monkeypatch.setattr("dtypesweep.runtimes.llama_cpp.writer._PART_BYTES", 100_000)
    (file,) = quantize(MAMBA, tmp_path, max_size=["6bpw"], **BRIEFLY).files
    assert len(file.parts) > 2
    assert_same_perplexity(MAMBA, file.path, 1e-2)


def test_a_preset_with_no_vocabulary_runs(monkeypatch, tmp_path):
    monkeypatch.setitem(PRESETS, "tiny", mamba.preset(512, 1, 64))
    report = quantize(
        "tiny", tmp_path / "m.gguf", dtype="q4_0", fit="absmax", seq_len=8, backend="cpu"
    )
    for build in BUILDS:
        assert "pp8" in build.run(
            "bench", *report.run_command[1:], "-p", 8, "-n", 1, "-r", 1, "-t", 1
        )


def test_files_of_llama_quantize_are_scored(tmp_path):
    quantize(MAMBA2_256, tmp_path / "f32.gguf", dtype="float32", **BRIEFLY)
    paths = [tmp_path / f"{kind}.gguf" for kind in ("Q8_0", "Q4_K_M", "IQ3_S")]
    for path in paths:
        CURRENT.run("quantize", tmp_path / "f32.gguf", path, path.stem)
    rows = sweep(model=MAMBA2_256, gguf=paths, **BRIEFLY | {"max_tokens": 256}).results
    assert [row.status for row in rows] == ["pass"] * 3
    assert 0 < rows[0].kl < rows[1].kl < rows[2].kl < 0.2


def test_the_benchmark_shows_us_ahead_of_llama_quantize(tmp_path):
    story = TEXT.read_text()
    for name, half in (
        ("judged", story[: len(story) // 2]),
        ("calibration", story[len(story) // 2 :]),
    ):
        (tmp_path / name).write_text(half)
    script = ROOT / "benchmarks" / "against_llama_quantize.py"
    options = "--types", "IQ3_M", "--chunks", 6, "--llama", CURRENT.folder
    run = python(script, MAMBA2_256, tmp_path / "judged", tmp_path / "calibration", *options)
    assert run.code == 0, run.err
    assert float(re.search(r"(\S+)×", run.out)[1]) <= 0.55
