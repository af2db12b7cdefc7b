"""Several budgets in one run, and what makes the folder ready for the hub."""

import os
import shlex

import gguf
import pytest
import yaml

from dtypesweep import DtypesweepWarning, quantize, sweep
from dtypesweep.checkpoints import checkpoint
from tests.helpers import QUICK, TEXT, copy_checkpoint

pytestmark = pytest.mark.usefixtures("brief_calibration")

SCORED = {"text": TEXT, "max_tokens": 32, "backend": "cpu"}
CARD = """---
license: other
license_name: "<b>odd</b> | terms\\n---\\ninjected: true"
language: [en, no]
author: [A, B]
base_model: state-spaces/mamba2-130m
tags:
  - ssm
---
# A model
"""


@pytest.fixture
def model(tmp_path):
    folder = copy_checkpoint("mamba2", tmp_path / "Tiny-Mamba-chat")
    (folder / "README.md").write_bytes(CARD.replace("\n", "\r\n").encode("utf-8-sig"))
    return folder


def keys_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def test_each_file_is_what_its_budget_alone_gives_and_the_work_is_done_once(model, tmp_path):
    ends = []

    def note_end(stage, done, total):
        ends.extend([stage] * (done == total))

    out = tmp_path / "new" / "out"
    report = quantize(model, out, max_size=["5bpw", 130_000, "1GB"], on_progress=note_end, **SCORED)
    for stage in "Sampling text to calibrate on", "Calibrating", "Predicting", "Probing":
        assert ends.count(stage) == 1
    assert (report.ok, report.path) == (True, str(out))
    small, middle, large = report.results
    assert 4.8 < small.bits_per_weight <= 5 and middle.file_bytes <= 130_000
    assert small.kl > middle.kl > large.kl
    assert [file.path for file in report.files] == [row.file for row in report.results]
    names = [os.path.basename(row.file) for row in report.results]
    assert sorted(os.listdir(out)) == sorted([*names, "README.md"])
    assert names[0].startswith("Tiny-Mamba-")
    assert names[0].endswith(f"-{small.bits_per_weight:.2f}BPW".replace(".", "_") + ".gguf")
    assert "general.file_type" not in keys_of(small.file)
    alone = quantize(model, tmp_path / "alone.gguf", max_size=130_000, **SCORED)
    assert (tmp_path / "alone.gguf").read_bytes() == (out / names[1]).read_bytes()
    assert alone.plan == report.files[1].plan


def test_the_page_has_the_figures_and_a_command_that_makes_the_same_files(
    cli, model, tmp_path, monkeypatch
):
    out, plot = tmp_path / "out", tmp_path / "ladder.svg"
    options = "quantize", "--model", model, "--save", out, *QUICK, "--max-size", "5bpw,6bpw"
    rows = cli(*options, "--format", "json", "--plot", plot).json["results"]
    page = (out / "README.md").read_text()
    facts = yaml.safe_load(page.split("\n---\n")[0].removeprefix("---\n"))
    assert facts["license_name"] == "<b>odd</b> | terms\n---\ninjected: true"
    assert (facts["language"], "injected" in facts, str(tmp_path) in page) == (
        ["en", "no"],
        False,
        False,
    )
    for row in rows:
        assert f"| {os.path.basename(row['file'])} |" in page
        assert f"{row['bits_per_weight']:.2f} bits" in plot.read_text()

    before = {path.name: path.read_bytes() for path in out.iterdir()}
    (tmp_path / TEXT.name).write_bytes(TEXT.read_bytes())
    monkeypatch.chdir(tmp_path)
    (command,) = (line for line in page.splitlines() if line.startswith("    dtypesweep "))
    (out / "README.md").write_bytes(page.replace("\n", "\r\n").encode())
    run = cli(*shlex.split(command)[1:], "--backend", "cpu", "--format", "table")
    assert (run.code, run.out.count("Saved "), "left as it is" in run.err) == (0, 2, False)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_a_page_that_someone_wrote_or_changed_is_kept(model, tmp_path):
    options = SCORED | {"max_size": ["8bpw"], "overrides": {"*": "q5_0"}, "fit": "absmax"}
    quantize(model, tmp_path / "out", **options)
    (page := tmp_path / "out" / "README.md").write_text("Mine. " + page.read_text())
    for folder in tmp_path / "out", model:
        before = (folder / "README.md").read_bytes()
        with pytest.warns(DtypesweepWarning, match="left as it is"):
            (row,) = quantize(model, folder, **options).results
        assert ((folder / "README.md").read_bytes(), row.file.endswith("-Q5_0.gguf")) == (
            before,
            True,
        )


def test_a_kl_that_cannot_be_met_costs_only_its_own_file(cli, model, tmp_path):
    options = "--save", tmp_path / "out", "--set", "in_proj=q8_0", "--max-kl", "0.05,0.0"
    run = cli("quantize", "--model", model, *QUICK, *options)
    assert (run.code, run.out.count("Saved "), "nearest that can be met" in run.out) == (1, 1, True)
    assert len(os.listdir(tmp_path / "out")) == 2


def test_a_size_that_the_headers_rule_out_reads_no_weights(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "checkpoint_identity", None)
    for style in "plain", "table", "json":
        options = "--save", tmp_path / "out", "--max-size", "1bpw,1GB", "--format", style
        run = cli("quantize", "--model", model, *options)
        assert (run.code, "max_size" in run.out.replace("-", "_")) == (1, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("save", "budget", "words"),
    [
        ("out", ("--max-size", "1,5GB"), "commas make a list"),
        ("out", ("--max-kl", "0,01"), "commas make a list"),
        ("out", ("--max-kl", "0.1,x"), "must be a number"),
        ("out", ("--max-size", "1GB,"), "--max-size"),
        ("out.gguf", ("--max-size", "1GB,2GB"), "names a folder"),
        (".", ("--max-size", "1GB"), "folder"),
    ],
)
def test_bad_ladders(cli, model, tmp_path, save, budget, words):
    cli("quantize", "--model", model, "--save", tmp_path / save, *budget).assert_refused(words)


def test_the_file_has_the_cards_facts_and_a_label(model, tmp_path, caplog):
    quantize(model, tmp_path / "m.gguf", dtype="q4_0", fit="absmax", **SCORED)
    assert caplog.messages == []
    keys = {k.removeprefix("general."): v for k, v in keys_of(tmp_path / "m.gguf").items()}
    assert (keys["license"], keys["languages"], keys["tags"]) == ("other", ["en", "no"], ["ssm"])
    assert (keys["author"], keys["base_model.0.organization"]) == ("A,B", "State Spaces")
    assert keys["file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0


def test_a_damaged_card_is_a_warning_and_no_name_leads_out_of_the_folder(model, tmp_path):
    options = SCORED | {"max_size": ["8bpw"], "overrides": {"*": "q5_0"}, "fit": "absmax"}
    (model / "README.md").write_text("---\nlicense: [unclosed\n---\n")
    with pytest.warns(DtypesweepWarning, match="model card"):
        assert quantize(model, tmp_path / "a", **options).ok
    (model / "README.md").write_text("---\nbasename: ../..\nfinetune: /../../x\n---\n")
    (row,) = quantize(model, tmp_path / "b", **options).results
    assert os.path.dirname(row.file) == str(tmp_path / "b")


def test_a_large_file_is_split_within_its_budget(model, tmp_path, monkeypatch):
    monkeypatch.setattr("dtypesweep.runtimes.llama_cpp.writer._PART_BYTES", 40_000)
    report = quantize(model, tmp_path / "m.gguf", max_size=130_000, **SCORED)
    count = len(report.parts)
    assert count > 2 and report.path == str(tmp_path / f"m-00001-of-{count:05}.gguf")
    assert sum(map(os.path.getsize, report.parts)) == report.file_bytes <= 130_000
    assert sweep(model=model, gguf=report.parts[-1], **SCORED).results[0].kl == report.results[0].kl
