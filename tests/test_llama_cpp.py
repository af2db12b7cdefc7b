"""The real llama.cpp loads our files, tokenises as we do, and gives our perplexity."""

import json
import re
import subprocess

import numpy as np
import pytest
from dtypesweep.inputs.tokenizer import token_ids

from dtypesweep import quantize, sweep
from dtypesweep.backends.select import open_named
from dtypesweep.checkpoints.gguf.reader import read_gguf
from dtypesweep.checkpoints.gguf.vocabulary import _SPLITTING_RULES
from dtypesweep.measure.evaluate import evaluator
from dtypesweep.measure.workload import WorkloadRequest
from dtypesweep.models.stored import StoredModel
from dtypesweep.spec import presets
from tests.helpers import (
    CHECKPOINTS,
    LLAMA_CPP,
    MAMBA2_256,
    ROOT,
    TEXT,
    copy_checkpoint,
    edit_tensors,
    python,
)
from tests.hybrids import HYBRIDS, save_hybrid

pytestmark = [pytest.mark.llama_cpp, pytest.mark.usefixtures("brief_calibration")]

BRIEFLY = {"text": TEXT, "max_tokens": 16, "backend": "cpu"}
AWKWARD = (
    "It's 12345 o'clock,  she'd said… naïve 東京 🙂\n\n\tTabs  and   spaces!!! HTTPServer x=1+2"
)


def llama(tool, *arguments):
    command = [LLAMA_CPP / "bin" / f"llama-{tool}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-3000:].decode(errors="replace")
    return (done.stdout + done.stderr).decode(errors="replace")


def perplexities(model, path, decoded):
    """llama.cpp's and ours, over the second half of each window, which is all that it scores."""
    output = llama(
        "perplexity", "-m", path, "-f", TEXT, "-c", 128, "-b", 128, "--chunks", 12, "-t", 1
    )
    workload = WorkloadRequest(model, text=TEXT, max_tokens=12 * 128).load()
    master = read_gguf(path, workload.master).decoded if decoded else workload.master
    with open_named("cpu") as backend:
        runner = evaluator(backend, workload, "off")
        runner.run_master()
        nll = runner.run(StoredModel.unrounded(master)).scores["nll"]
    return float(re.search(r"PPL = (\S+)", output)[1]), np.exp(nll[:, 64:-1].mean())


@pytest.mark.parametrize("model", [*CHECKPOINTS.values(), MAMBA2_256], ids=lambda path: path.name)
def test_float32_and_a_mix_give_our_perplexity(tmp_path, model):
    path = tmp_path / "m.gguf"
    whole = quantize(model, path, dtype="float32", **BRIEFLY)
    theirs, ours = perplexities(model, path, decoded=False)
    assert theirs == pytest.approx(ours, rel=1e-3)
    report = quantize(
        model, path, max_size=whole.file_bytes // (5 if model == MAMBA2_256 else 3), **BRIEFLY
    )
    theirs, ours = perplexities(model, path, decoded=True)
    assert theirs == pytest.approx(ours, rel=1e-2)
    assert "It was" in llama("completion", *report.run_command[1:], "-t", 1)


@pytest.mark.filterwarnings("ignore:the master is no better than chance")
@pytest.mark.parametrize("name", HYBRIDS)
def test_hybrids_give_our_perplexity(tmp_path, name):
    model, path = save_hybrid(name, tmp_path / "m"), tmp_path / "m.gguf"
    whole = quantize(model, path, dtype="float32", **BRIEFLY)
    theirs, ours = perplexities(model, path, decoded=False)
    assert (theirs, whole.results[0].kl) == (
        pytest.approx(ours, rel=1e-3),
        pytest.approx(0, abs=1e-9),
    )
    assert quantize(model, path, max_size=whole.file_bytes // 4, **BRIEFLY).ok
    theirs, ours = perplexities(model, path, decoded=True)
    assert theirs == pytest.approx(ours, rel=1e-2)


@pytest.mark.parametrize(
    "dtype", ["q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q4_1", "bf16"]
)
def test_each_kind_of_block(tmp_path, dtype):
    quantize(MAMBA2_256, tmp_path / "m.gguf", dtype=dtype, fit="absmax", **BRIEFLY)
    theirs, ours = perplexities(MAMBA2_256, tmp_path / "m.gguf", decoded=True)
    assert theirs == pytest.approx(ours, rel=1e-2)


def test_a_convolution_with_no_bias(tmp_path):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    edit_tensors(folder, lambda t: [t.pop(name) for name in [*t] if name.endswith("conv1d.bias")])
    (folder / "config.json").write_text('{"model_type": "mamba"}')
    quantize(folder, tmp_path / "m.gguf", dtype="float32", **BRIEFLY)
    theirs, ours = perplexities(folder, tmp_path / "m.gguf", decoded=False)
    assert theirs == pytest.approx(ours, rel=1e-3)


def test_a_preset_with_no_vocabulary_runs(monkeypatch, tmp_path):
    monkeypatch.setitem(presets.PRESETS, "tiny", presets.mamba(512, 1, 64))
    report = quantize(
        "tiny", tmp_path / "m.gguf", dtype="q4_0", fit="absmax", seq_len=8, backend="cpu"
    )
    assert "pp8" in llama("bench", *report.run_command[1:], "-p", 8, "-n", 1, "-r", 1, "-t", 1)


def byte_level(*steps):
    def change(definition):
        last = definition["pre_tokenizer"]
        parts = [last | step if step["type"] == "ByteLevel" else step for step in steps]
        definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": parts}

    return change


def split_by(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def sentencepiece_style(**stages):
    def change(definition):
        model = definition["model"]
        merges = [[part.replace("Ġ", "▁") for part in pair] for pair in model["merges"][:1500]]
        merges = [pair for pair in merges if "".join(pair).replace("▁", "").isascii()]
        letters = [chr(code) for code in range(33, 127)]
        tokens = [
            "<unk>",
            "<s>",
            "</s>",
            *(f"<0x{byte:02X}>" for byte in range(256)),
            "▁",
            *letters,
        ]
        vocabulary = {
            token: n for n, token in enumerate(dict.fromkeys([*tokens, *map("".join, merges)]))
        }
        model.update(
            vocab=vocabulary, merges=merges, byte_fallback=True, unk_token="<unk>", fuse_unk=True
        )
        template = definition["added_tokens"][0]
        added = [template | {"id": n, "content": token} for n, token in enumerate(tokens[:3])]
        definition.update({"added_tokens": added, "pre_tokenizer": None, "decoder": None} | stages)

    return change


GPT2, BYTES = {"type": "ByteLevel"}, {"type": "ByteLevel", "use_regex": False}
SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
TOKENIZERS = {
    "gpt-2": byte_level(GPT2),
    "starcoder": byte_level({"type": "Digits", "individual_digits": True}, GPT2),
    "falcon": byte_level(
        {"type": "Punctuation", "behavior": "Contiguous"},
        GPT2,
        {"type": "Digits", "individual_digits": False},
        split_by("[0-9][0-9][0-9]"),
    ),
    **{
        name: byte_level(split_by(steps[0]), BYTES)
        for steps, name in _SPLITTING_RULES.items()
        if len(steps[0]) > 20
    },
    "normalizer": sentencepiece_style(normalizer={"type": "Sequence", "normalizers": SPACES}),
    "metaspace": sentencepiece_style(pre_tokenizer=METASPACE | {"prepend_scheme": "first"}),
    "no first space": sentencepiece_style(pre_tokenizer=METASPACE | {"prepend_scheme": "never"}),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_it_tokenises_as_we_do(tmp_path, kind):
    definition = json.loads((MAMBA2_256 / "tokenizer.json").read_text())
    TOKENIZERS[kind](definition)
    (tokenizer := tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    (text := tmp_path / "t.txt").write_text(TEXT.read_text() + AWKWARD)
    quantize(MAMBA2_256, tmp_path / "m.gguf", dtype="f16", tokenizer=tokenizer, **BRIEFLY)
    output = llama(
        "tokenize", "-m", tmp_path / "m.gguf", "-f", text, "--ids", "--no-escape", "--log-disable"
    )
    assert json.loads(output.splitlines()[0]) == token_ids(tokenizer, text.read_text()).tolist()


def test_files_of_llama_quantize_are_scored(tmp_path):
    quantize(MAMBA2_256, tmp_path / "f32.gguf", dtype="float32", **BRIEFLY)
    paths = [tmp_path / f"{kind}.gguf" for kind in ("Q8_0", "Q4_K_M", "IQ3_S")]
    for path in paths:
        llama("quantize", tmp_path / "f32.gguf", path, path.stem)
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
    options = "--types", "Q3_K_M", "--chunks", 6, "--llama", LLAMA_CPP / "bin"
    run = python(script, MAMBA2_256, tmp_path / "judged", tmp_path / "calibration", *options)
    assert run.code == 0, run.err
    assert float(re.search(r"(\S+)×", run.out)[1]) <= 0.55
