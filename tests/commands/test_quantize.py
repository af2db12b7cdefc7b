import json
import os
import shutil
import signal

import gguf
import numpy as np
import pytest

from dtypesweep import DtypesweepWarning, quantize, sweep
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.cpu.host import HostBackend
from dtypesweep.checkpoints.load import load_master
from dtypesweep.rounding.sampling import sampled_model
from dtypesweep.spec.types import PRESETS, mamba
from tests.helpers import (
    CHECKPOINTS,
    DATA,
    MAMBA,
    MAMBA2_256,
    NO_GPUS,
    QUICK,
    TEXT,
    command,
    copy_checkpoint,
    edit_json,
    edit_tensors,
    python,
    with_scaled_inputs,
)

pytestmark = pytest.mark.usefixtures("brief_calibration")

MAMBA2 = CHECKPOINTS["mamba2"]
SCORED = {"text": TEXT, "max_tokens": 512, "backend": "cpu"}


@pytest.fixture
def save(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "modèl [1].gguf"


def test_a_size_is_met_with_a_mix_that_beats_one_dtype(backend, save):
    options = SCORED | {"backend": backend}
    uniform = quantize(MAMBA, save, dtype="q4_0", **options)
    mixed = quantize(MAMBA, save, max_size=uniform.file_bytes, **options)
    assert (mixed.ok, mixed.path, os.listdir(save.parent)) == (True, str(save), [save.name])
    assert 0.97 * uniform.file_bytes < mixed.file_bytes == save.stat().st_size <= uniform.file_bytes
    assert mixed.results[0].kl < 0.8 * uniform.results[0].kl
    stored = [tensor.tensor_type.name.lower() for tensor in gguf.GGUFReader(save).tensors]
    assert [name for name in stored if name != "f32"] == [
        name.replace("float", "f") for name in mixed.plan.values() if name != "float32"
    ]
    (row,) = sweep(model=MAMBA, gguf=save, **options).results
    assert (row.dtype, row.kl, row.file_bytes) == (save.name, mixed.results[0].kl, mixed.file_bytes)


def test_a_kl_is_met_and_a_looser_one_gives_a_smaller_file(save):
    tight, loose = (quantize(MAMBA2, save, max_kl=kl, **SCORED) for kl in (0.001, 0.005))
    assert 0.0005 < tight.results[0].kl <= 0.001 < loose.results[0].kl <= 0.005
    assert loose.file_bytes < tight.file_bytes


def test_a_search_keeps_few_of_its_tries_on_the_disk(save):
    def count(stage, done, total):
        if stage in ("Measuring a mix", "Writing"):
            work = save.parent.rglob("*")
            mixes = {k.parent for k in work if k.is_file() and b"packed.npy" in k.read_bytes()}
            held.append(len(mixes))

    held = []
    quantize(MAMBA2, save, max_kl=0.002, on_progress=count, **SCORED)
    assert (max(held), held[-1]) == (2, 1)


@pytest.mark.parametrize(("more_damage", "chosen"), [(1.03, "q4_0"), (1.1, "q5_0")])
def test_of_two_types_that_are_nearly_equal_the_faster_wins(monkeypatch, save, more_damage, chosen):
    def predicted(backend, master, calibration, costs, candidates, *_):
        damage = {"q4_0": more_damage, "q5_0": 1}
        return {k: [damage.get(s.dtype.name, 9) for s in own] for k, own in candidates.items()}

    monkeypatch.setattr("dtypesweep.commands.quantize.quantizer.predict_damage", predicted)
    report = quantize(MAMBA2, save, max_size="1GB", fit="absmax", **SCORED)
    assert {*report.plan.values()} == {chosen}


def test_two_bits_a_weight_make_a_file_that_is_known_for_the_model(save):
    options = SCORED | {"max_tokens": 128}
    report = quantize(MAMBA2_256, save, max_size="2.1bpw", **options)
    assert (report.ok, "iq2_xxs" in report.plan.values()) == (True, True)
    assert sweep(model=MAMBA2_256, gguf=save, **options).results[0].kl == report.results[0].kl < 0.5


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("dtype", ["float32", "bf16", "q4_1"])
def test_the_file_computes_what_the_sweep_does(save, name, dtype):
    options = SCORED | {"max_tokens": 64, "dtype": dtype, "activations": "float32"}
    (row,) = quantize(CHECKPOINTS[name], save, fit="absmax", **options).results
    (swept,) = sweep(model=CHECKPOINTS[name], **options).results
    assert (row.status, row.model_bytes, row.fallbacks) == (
        "pass",
        swept.model_bytes,
        swept.fallbacks,
    )
    assert (row.perplexity, row.kl) == pytest.approx(
        (swept.perplexity, swept.kl), rel=1e-3, abs=1e-7
    )


def test_the_command_shows_progress_the_mix_and_how_to_run_it(cli, save, tmp_path):
    options = "--model", MAMBA2, "--save", save, "--max-size", "110kB", "--backend", "cpu"
    run = cli("quantize", *options, "--set", "layers.1=q8_0", "--plot", tmp_path / "mix.svg")
    assert run.code == 0, run.err
    assert "in_proj    dtype=q8_0" in run.out
    assert "scored on 2 × 128 sampled tokens" in run.out
    assert run.out.endswith(f"Run it with: llama-completion -m '{save}' -p 'It was' -n 64\n")
    assert {"Sampling text to score…", "Sampling text to calibrate on…"} < {*run.err.splitlines()}
    assert "<svg" in (tmp_path / "mix.svg").read_text()


@pytest.mark.parametrize("style", ["json", "table", "csv", "markdown"])
def test_every_format(cli, save, style):
    options = "--dtype", "q4_k", "--fit", "mse", "--format", style
    run = cli("quantize", "--model", MAMBA2, "--save", save, *QUICK, *options)
    assert (run.code, "q5_0" in run.out) == (0, True)
    if style == "json":
        assert (run.json["path"], run.json["file_bytes"]) == (str(save), save.stat().st_size)
        assert run.json["plan"]["backbone.embeddings.weight"] == "q5_0"


@pytest.mark.parametrize(("option", "limit"), [("--max-size", "1kB"), ("--max-kl", 0)])
def test_a_budget_that_cannot_be_met_names_one_that_can(cli, save, option, limit):
    save.write_text("GGUF, earlier")
    words = "quantize", "--model", MAMBA2, "--save", save, *QUICK, "--set", "in_proj=q8_0", option
    run = cli(*words, limit)
    assert (run.code, save.read_text(), os.listdir(save.parent)) == (
        1,
        "GGUF, earlier",
        [save.name],
    )
    assert cli(*words, run.out.split()[-1]).code == 0


def test_very_few_tokens_of_calibration_are_warned_of(save):
    with pytest.warns(DtypesweepWarning, match="300 tokens are few"):
        report = quantize(MAMBA2, save, dtype="q8_0", calibration_tokens=300, **SCORED)
    assert report.settings["calibration_tokens"] == 256


def test_a_preset_has_no_vocabulary(monkeypatch, save):
    monkeypatch.setitem(PRESETS, "tiny", mamba.preset(32, 2, 64))
    report = quantize("tiny", save, max_size="40kB", backend="cpu")
    assert (report.ok, report.run_command[0]) == (True, "llama-bench")
    assert gguf.GGUFReader(save).get_field("tokenizer.ggml.model").contents() == "none"


@pytest.fixture
def refused(cli, save, monkeypatch):
    """Asserts that the command is refused before any backend is opened, and saves nothing."""
    monkeypatch.setattr(HostBackend, "__init__", None)

    def check(words, *arguments, model=MAMBA2):
        cli(
            "quantize", "--model", model, "--save", save, "--backend", "cpu", *arguments
        ).assert_refused(words)
        assert os.listdir(save.parent) == []

    return check


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "takes one of --max-size, --max-kl, --dtype"),
        (("--dtype", "q4_0", "--max-kl", 1), "takes one of"),
        (("--dtype", "int4"), "GGUF cannot hold int4"),
        (("--max-kl", 1, "--set", "in_proj=nvfp4"), "nvfp4 is a ggml type, but"),
        (("--max-kl", -1), "--max-kl"),
        (("--max-size", "big"), "--max-size"),
        (("--max-kl", 1, "--text", TEXT, "--calibration", TEXT), "the text that is scored"),
        (("--dtype", "q4_0", "--fit", "mse", "--calibration", TEXT), "needs --fit gptq"),
        (("--dtype", "q4_0", "--fit", "mse", "--calibration-tokens", 999), "needs --fit gptq"),
        (("--max-kl", 1, "--calibration-tokens", 127), "--calibration-tokens"),
    ],
)
def test_bad_arguments(refused, arguments, words):
    refused(words, *arguments)


def test_models_that_gguf_cannot_hold(refused, tmp_path):
    refused("needs a language model", "--max-kl", 1, model="smoke")
    refused("dt_limit", "--max-kl", 1, model=DATA / "inputs" / "fla-dt-limit")
    refused("norm_before_gate", "--max-kl", 1, model=DATA / "inputs" / "fla-norm-before-gate")
    falcon = copy_checkpoint("falcon-mamba", tmp_path / "falcon")
    edit_json(falcon / "config.json", mixer_rms_eps=0.01)
    refused("mixer_rms_eps", "--max-kl", 1, model=falcon)
    folder = copy_checkpoint("mamba", tmp_path / "m")
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    refused("Lowercase", "--max-kl", 1, model=folder)
    edit_json(folder / "tokenizer.json", normalizer=None, pre_tokenizer={"type": "Whitespace"})
    refused("only byte-level BPE", "--max-kl", 1, model=folder)
    (folder / "tokenizer.json").unlink()
    refused("--tokenizer", "--max-kl", 1, model=folder)


def test_no_room_on_the_disk(refused, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    refused("no room for", "--dtype", "float32")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "tokenizer_config.json"])
def test_no_input_is_replaced(cli, tmp_path, name):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    (folder / "tokenizer_config.json").write_text("{}")
    before = (folder / name).read_bytes()
    cli("quantize", "--model", folder, "--save", folder / name, "--max-kl", 1).assert_refused(
        "overwrite"
    )
    assert (folder / name).read_bytes() == before


@pytest.mark.parametrize(("fault", "code"), [(KeyboardInterrupt, 130), (None, 1)])
def test_a_file_that_was_not_seen_to_pass_never_appears(cli, monkeypatch, save, fault, code):
    conv = CpuBackend.conv

    def faulty(self, x, weight, bias, state, out, sequences):
        conv(self, x, weight, bias, state, out, sequences)
        if list(save.parent.glob("*/drafts-*/*.gguf")):
            out *= 1.01
            if fault:
                raise fault

    monkeypatch.setattr(CpuBackend, "conv", faulty)
    run = cli("quantize", "--model", MAMBA2, "--save", save, *QUICK, "--dtype", "f16")
    assert (run.code, os.listdir(save.parent), "Not saved" in run.out) == (code, [], True)


def test_special_tokens_and_the_chat_template_are_kept(save, tmp_path):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    config = {"eos_token": "<|endoftext|>", "chat_template": "{{ 'é' }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-16")
    edit_tensors(
        folder,
        lambda t: t.update({(k := "backbone.embeddings.weight"): np.pad(t[k], ((0, 8), (0, 0)))}),
    )
    quantize(folder, save, dtype="float16", **SCORED | {"max_tokens": 8})
    fields = {
        name.split(".")[-1]: field.contents()
        for name, field in gguf.GGUFReader(save).fields.items()
    }
    assert (fields["chat_template"], fields["eos_token_id"], fields["add_bos_token"]) == (
        "{{ 'é' }}",
        0,
        False,
    )
    assert (len(fields["tokens"]), fields["token_type"][0], fields["token_type"][-1]) == (520, 3, 5)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("best.safetensors", None, "another kind of file"),
        ("notes.txt", None, "notes.gguf"),
        ("m.gguf", b"precious", "not a GGUF file"),
    ],
)
def test_only_a_gguf_is_named_or_replaced(cli, tmp_path, name, content, words):
    if content:
        (tmp_path / name).write_bytes(content)
    cli("quantize", "--model", MAMBA, "--save", tmp_path / name, "--dtype", "f16").assert_refused(
        words
    )
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content] * bool(content)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_request_to_end_leaves_no_draft(save, ending):
    script = f"""
import os, sys
from dtypesweep.cli.main import main
from dtypesweep.commands.quantize.quantizer import Quantizer
Quantizer.measure = lambda *_: os.kill(os.getpid(), {int(ending)})
main(sys.argv[1:])"""
    options = "quantize", "--model", MAMBA2, "--save", save, *QUICK, "--dtype", "f16"
    run = python("-c", script, *options, preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL))
    assert (run.code, os.listdir(save.parent), "Not saved" in run.out) == (130, [], True)


@pytest.mark.parametrize("vendor", ["rocm", "cuda"])
def test_a_gpu_that_is_named_and_absent_is_exit_3(save, vendor):
    run = command(
        "quantize",
        "--model",
        MAMBA2,
        "--save",
        save,
        "--dtype",
        "f16",
        "--backend",
        vendor,
        env=NO_GPUS,
    )
    assert (run.code, save.exists()) == (3, False)


def test_a_state_that_never_decays(save, tmp_path):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    edit_tensors(folder, lambda t: t["backbone.layers.0.mixer.A_log"][:4].fill(-120))
    options = SCORED | {"max_tokens": 128}
    report = quantize(folder, save, dtype="float32", **options)
    assert (report.ok, report.results[0].kl < 1e-9) == (True, True)
    assert sweep(model=folder, gguf=save, **options).ok


def test_mxfp4_is_written_as_the_sweep_rounds_it(save):
    options = SCORED | {"max_tokens": 64, "dtype": "mxfp4", "fit": "absmax"}
    (row,) = quantize(MAMBA, save, activations="float32", **options).results
    (swept,) = sweep(model=MAMBA, overrides={"dt_proj": "float16"}, **options).results
    assert (row.fallbacks, row.kl) == ({"dt_proj": "float16"}, pytest.approx(swept.kl, rel=1e-3))


def test_every_warning_is_in_the_report(tmp_path):
    with pytest.warns(DtypesweepWarning, match="saturate") as given:
        report = sweep("float16", model=with_scaled_inputs(tmp_path / "m", 1e-7), backend="cpu")
    assert report.warnings == [str(warning.message) for warning in given]


def test_sampling_takes_the_widest_type_that_fits_or_is_refused_at_once(
    cli, monkeypatch, save, tmp_path
):
    backend, master = CpuBackend(), load_master(MAMBA)
    for dtype in "int8", "int6", "int5", "int4":
        model = sampled_model(backend, master)
        assert {storage.dtype.name for storage in model.storages.values()} == {dtype}
        backend.model_bytes = model.model_bytes - 1
    monkeypatch.setattr("dtypesweep.backends.cpu.host._MODEL_SHARE_OF_MEMORY", 1e-9)
    options = "quantize", "--model", MAMBA, "--save", save, *QUICK, "--dtype", "q4_0"
    cli(*options).assert_refused("even in int4", "--calibration and --text")
    (tmp_path / "other.txt").write_text("Some quite different words. " * 150)
    assert cli(*options, "--calibration", tmp_path / "other.txt").code == 0
