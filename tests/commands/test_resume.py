"""A run that is stopped goes on from its last finished step, and gives the same bytes."""

import errno
import os
import signal

import numpy as np
import pytest

from dtypesweep import InputError, decode, encode, quantize
from dtypesweep.backends import cache
from dtypesweep.commands.outcome import Interrupted
from dtypesweep.commands.quantize.quantizer import Quantizer
from dtypesweep.formats.codec import storage_of
from dtypesweep.rounding.saved_work import SavedMatrices, SavedWork
from tests.helpers import CHECKPOINTS, copy_checkpoint, edit_tensors, python
from tests.hybrids import HYBRIDS, save_random

pytestmark = pytest.mark.usefixtures("brief_calibration")

MODEL = CHECKPOINTS["mamba2"]
OPTIONS = {"max_size": 130_000, "backend": "cpu"}
KILLED = """
import os, signal, sys
from dtypesweep import quantize
from dtypesweep.commands.quantize import quantizer
from dtypesweep.inputs import calibration
from dtypesweep.rounding import probes, retries
calibration._LEAST_TOKENS, calibration._TOKENS_PER_INPUT = 2048, 0
calibration._MOST_CARRYING_TOKENS, retries._MOST_TRIES = 0, 1
probes._PROBE_WINDOWS, quantizer._SCORED_SAMPLE_TOKENS = 2, 256

def die(stage, done, total):
    print(stage, flush=True)
    if stage == sys.argv[3] and done == min(2, total):
        os.kill(os.getpid(), signal.SIGKILL)

quantize(*sys.argv[1:3], max_size=130_000, backend="cpu", on_progress=die)
"""


def stopped(save, stop_at, model=MODEL, **options):
    def interrupt(stage, done, total):
        if stage == stop_at:
            raise KeyboardInterrupt

    with pytest.raises(Interrupted) as interruption:
        quantize(model, save, on_progress=interrupt, **OPTIONS | options)
    return interruption.value.report


def stages_of(save, model=MODEL, **options):
    stages = set()
    quantize(model, save, on_progress=lambda stage, *_: stages.add(stage), **OPTIONS | options)
    return stages


def test_after_kills_and_damage_the_file_is_the_same(tmp_path):
    quantize(MODEL, tmp_path / "whole.gguf", **OPTIONS)
    (out := tmp_path / "out").mkdir()
    finished = set()
    for stage in "Calibrating", "Predicting", "Probing", "Rounding", "Writing":
        run = python("-c", KILLED, MODEL, out / "m.gguf", stage)
        assert (run.code, finished & {*run.out.splitlines()}) == (-signal.SIGKILL, set()), run.err
        finished |= {*run.out.splitlines()} - {stage, "Surveying activations"}
    (work,) = out.iterdir()
    entries = sorted(path for path in work.rglob("*") if path.is_file())
    for path in entries[0::3]:
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    for path, other in zip(entries[1::6], entries[2::6], strict=False):
        path.write_bytes(other.read_bytes())
    assert quantize(MODEL, out / "m.gguf", **OPTIONS).ok
    assert os.listdir(out) == ["m.gguf"]
    assert (out / "m.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.filterwarnings("ignore:the master is no better than chance")
@pytest.mark.parametrize("saved_matrices", [0, 20])
def test_a_stop_between_any_matrices_changes_nothing(tmp_path, monkeypatch, saved_matrices):
    """The model has a tied embedding, outliers, and an expert that is shared."""

    def with_outliers(tensors):
        tensors["model.layers.0.input_layernorm.weight"][::16] = 20

    def put_some(saved, key, value):
        if len(names) == stop_after:
            raise KeyboardInterrupt
        names.append(key[0])
        put(saved, key, value)

    config, layers = HYBRIDS["qwen-experts"]
    model = save_random(config | {"tie_word_embeddings": True}, layers, tmp_path / "model")
    edit_tensors(model, with_outliers)
    put, names, stop_after = SavedMatrices.put, [], None
    monkeypatch.setattr(SavedMatrices, "put", put_some)
    options = {"dtype": "q4_0", "backend": "cpu"}
    assert quantize(model, tmp_path / "whole.gguf", **options).rescaled
    assert len(names) == len({*names})
    names, stop_after = [], saved_matrices
    with pytest.raises(Interrupted):
        quantize(model, tmp_path / "m.gguf", **options)
    stop_after = None
    assert quantize(model, tmp_path / "m.gguf", **options).ok
    assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.parametrize("change", ["nothing", "seed", "weights"])
def test_only_the_same_model_and_options_reuse_the_work(tmp_path, change):
    model, save = copy_checkpoint("mamba", tmp_path / "model"), tmp_path / "m.gguf"
    stopped(save, "Calibrating", model, fit="absmax", max_size="1GB")
    if change == "weights":
        edit_tensors(model, lambda tensors: tensors["backbone.norm_f.weight"].fill(1))
    stages = stages_of(save, model, fit="absmax", max_size="1GB", seed=int(change == "seed"))
    assert ("Sampling text to calibrate on" in stages) == (change != "nothing")


def test_the_command_says_where_the_work_is(cli, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Quantizer, "choose", interrupt)
    run = cli(
        "quantize",
        "--model",
        MODEL,
        "--save",
        tmp_path / "m.gguf",
        "--max-kl",
        1,
        "--backend",
        "cpu",
    )
    (work,) = tmp_path.iterdir()
    size = sum(path.stat().st_size for path in work.iterdir())
    assert (run.code, f"in {work} ({size:,} bytes)" in run.out) == (130, True)


def test_a_full_disk_is_an_error_that_keeps_finished_files_and_work(monkeypatch, tmp_path):
    write, written = Quantizer.write, []

    def fill_up(*arguments):
        if written:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written.extend(write(*arguments))
        return written

    monkeypatch.setattr(Quantizer, "write", fill_up)
    with pytest.raises(InputError, match=r"No space left.*The work so far is in"):
        quantize(MODEL, tmp_path, max_size=["5bpw", "6bpw"], backend="cpu")
    assert [path.name for path in tmp_path.glob("*.gguf")] == [written[0].name]

    written.append(None)
    monkeypatch.setattr(cache, "store_in", fill_up)
    with pytest.raises(InputError, match=r"cannot save work in .*No space left"):
        quantize(MODEL, tmp_path / "other.gguf", **OPTIONS)


def test_a_matrix_in_pieces_comes_back_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr("dtypesweep.rounding.saved_work._PIECE_BYTES", 100)
    matrix = encode(np.random.default_rng(0).standard_normal((5, 256)), "nvfp4")
    work, key = SavedWork(tmp_path, None), ("name", storage_of(matrix))
    SavedMatrices(work, None).put(key, matrix)
    np.testing.assert_array_equal(decode(SavedMatrices(work, None).get(key)), decode(matrix))
    pieces = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(pieces) == 8
    for path in pieces:
        path.rename(aside := tmp_path / "aside")
        assert key not in SavedMatrices(work, None)
        aside.rename(path)
    assert key in SavedMatrices(work, None)
