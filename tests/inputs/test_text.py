import gzip
import json

import numpy as np
import pytest

from dtypesweep import DtypesweepWarning
from tests.helpers import MAMBA, TEXT, command, copy_checkpoint, edit_json, expected, workload_of


def windows(text=TEXT, **options):
    return workload_of(MAMBA, text=text, **options).inputs


def test_windows_drop_the_remainder_unless_it_is_all():
    assert windows().shape == (19, 128)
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
        == workload_of(MAMBA, text=TEXT, max_tokens=9).settings["text"]
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (b"caf\xe9 x", "UTF-8"),
        (b"abcde\0f", "binary"),
        (gzip.compress(b"Once upon a time", mtime=0), "gzip: unpack it"),
        (b"PAR1\x15\x04", "Parquet file: export"),
    ],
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


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("vocab.json", b'{"a": 0, "b": 1}', "only a vocabulary"),
        ("tokenizer.model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0", "SentencePiece"),
    ],
)
def test_other_kinds_of_tokenizer_are_named_with_the_cure(cli, tmp_path, name, content, cause):
    folder = copy_checkpoint("mamba", tmp_path / "m")
    (folder / "tokenizer.json").unlink()
    (folder / name).write_bytes(content)
    for named in (), ("--tokenizer", folder / name):
        cli("--model", folder, "--text", TEXT, *named).assert_refused(cause, "save_pretrained")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_are_scored_by_their_text(tmp_path, encoding):
    paragraphs = TEXT.read_text().split("\n\n")
    lines = [json.dumps({"id": n, "text": text}) for n, text in enumerate(paragraphs)]
    (path := tmp_path / "t.JSONL").write_bytes("\r\n\r\n".join(lines).encode(encoding))
    np.testing.assert_array_equal(windows(path), windows())


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"prompt": "a b c"}', "no record has a `text`"), ('{"text": "a b"}\n{"text', "line 2")],
)
def test_unusable_json_lines(cli, tmp_path, content, cause):
    (tmp_path / "t.jsonl").write_text(content)
    cli("--model", MAMBA, "--text", tmp_path / "t.jsonl").assert_refused("t.jsonl", cause)


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("t.txt", lambda texts: "\n".join(json.dumps({"text": text}) for text in texts)),
        ("t.json", lambda texts: "\n".join(json.dumps({"text": text}) for text in texts)),
        ("t.json", lambda texts: json.dumps([{"text": text} for text in texts], indent=2)),
        ("t", json.dumps),
        ("t", lambda texts: "\n".join(json.dumps({"text": text}, indent=2) for text in texts)),
        ("t", lambda texts: json.dumps([{"role": "prompter", "text": text} for text in texts])),
    ],
)
def test_records_are_known_by_their_content(tmp_path, name, saved):
    (tmp_path / name).write_text(saved(TEXT.read_text().split("\n\n")))
    np.testing.assert_array_equal(windows(tmp_path / name), windows())


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"data": [{"text": "a b"}]}', "no record has"), ('[{"text": "a', "not usable JSON")],
)
def test_json_itself_is_never_scored(cli, tmp_path, content, cause):
    (tmp_path / "t.json").write_text(content)
    cli("--model", MAMBA, "--text", tmp_path / "t.json").assert_refused("t.json", cause)


@pytest.mark.parametrize("start", ["[1]\n", "1984\n", '"Well"\n', "{It "])
def test_prose_that_starts_like_json_is_prose(tmp_path, start):
    (tmp_path / "t.txt").write_text(start + TEXT.read_text())
    assert windows(tmp_path / "t.txt").shape == (19, 128)


def test_records_with_no_text_get_a_warning(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"text": "Once upon a time"}\n{"title": "None"}\n')
    with pytest.warns(DtypesweepWarning, match="1 record.* no `text`.* line 2"):
        windows(tmp_path / "t.jsonl")


def test_a_text_about_gguf_is_not_one(tmp_path):
    (tmp_path / "t.txt").write_text("GGUF is a file format.")
    assert windows(tmp_path / "t.txt").size > 4
