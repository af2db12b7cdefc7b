import json

import numpy as np
import pytest

from dtypesweep.jobs.workload import Request
from tests.helpers import MAMBA, TEXT, command, copy_checkpoint, edit_json, expected


def windows(text=TEXT, **options):
    return Request(MAMBA, text=text, **options).load().inputs


def test_windows_drop_the_remainder_unless_it_is_all():
    assert windows().shape == (17, 128)
    assert windows()[0, :16].tolist() == expected("mamba")["first_tokens"]
    np.testing.assert_array_equal(windows(max_tokens=300), windows()[:2])
    np.testing.assert_array_equal(windows(max_tokens=5), windows()[:1, :5])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "my téxt.txt"
    path.write_bytes(TEXT.read_text().replace("\n", newline).encode(encoding))
    np.testing.assert_array_equal(windows(path), windows())


def test_standard_input_is_identified_by_content():
    options = "--model", MAMBA, "--dtype", "int8", "--max-tokens", 9, "--format", "json"
    piped = command(*options, "--backend", "cpu", "--text", "-", input=TEXT.read_bytes())
    assert (
        piped.json["settings"]["text"]
        == Request(MAMBA, text=TEXT, max_tokens=9).load().settings["text"]
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b" \n", "empty"), (b"caf\xe9 x", "UTF-8"), (b"abcde\0f", "binary")],
)
def test_unusable_texts(cli, tmp_path, content, cause):
    (tmp_path / "t.txt").write_bytes(content)
    cli("--model", MAMBA, "--text", tmp_path / "t.txt").assert_refused("t.txt", cause)


def test_a_saved_truncation_is_not_applied(tmp_path):
    tokenizer = copy_checkpoint("mamba", tmp_path / "m") / "tokenizer.json"
    cut = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    edit_json(tokenizer, truncation=cut)
    np.testing.assert_array_equal(windows(tokenizer=tokenizer), windows())


def test_unusable_tokenizers(cli, tmp_path):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    tokenizer, run = folder / "tokenizer.json", ("--model", folder, "--text", TEXT)
    definition = json.loads(tokenizer.read_text())
    definition["model"]["vocab"]["P"] = 600
    tokenizer.write_text(json.dumps(definition))
    cli(*run).assert_refused("tokenizer.json", "600", "vocabulary of 512")
    tokenizer.write_text("{}")
    cli(*run).assert_refused("tokenizer.json", "not a usable tokenizer")
    tokenizer.unlink()
    cli(*run).assert_refused("--tokenizer")
    assert cli(*run, "--tokenizer", MAMBA, "--dtype", "int8", "--max-tokens", 4).code == 0
