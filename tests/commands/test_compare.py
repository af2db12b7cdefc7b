import json
from xml.etree import ElementTree

import pytest

from dtypesweep.backends.cpu.host import HostBackend
from tests.helpers import DATA, MAMBA, QUICK, TEXT

SMOKE = DATA / "reports" / "schema-1-smoke.json"
STORY = DATA / "reports" / "schema-1-mamba.json"
CHECK = DATA / "reports" / "schema-1-check.json"
BENCH = DATA / "reports" / "schema-1-bench.json"
H100 = DATA / "reports" / "schema-1-mamba-h100.json"


@pytest.fixture
def altered(cli, tmp_path):
    def compare(change, stored=SMOKE, *options, reverse=False):
        report = json.loads(stored.read_text())
        change(report)
        (tmp_path / "b.json").write_text(json.dumps(report))
        return cli("compare", *[stored, tmp_path / "b.json"][:: -1 if reverse else 1], *options)

    return compare


def test_stored_schema_1_reports_agree_with_today(backend, cli, tmp_path):
    for stored, options in (SMOKE, ()), (STORY, ("--model", MAMBA, "--text", TEXT)):
        today = tmp_path / "today.json"
        assert cli(*options, "--backend", backend, "--verify", "off", "--output", today).code == 0
        run = cli("compare", stored, today)
        assert run.code == 0, run.out
        assert "34 of 34 dtypes agree" in run.out


def test_the_stored_h100_report_opens_and_holds_the_same_weights(cli):
    assert "34 of 34 dtypes agree" in cli("compare", H100, H100).out
    # Its text was another, which is all that keeps it from being compared with the newer report.
    cli("compare", H100, STORY).assert_refused("differ in the setting 'windows'")
    h100, story = (json.loads(path.read_text()) for path in (H100, STORY))
    assert h100["settings"]["model"] == story["settings"]["model"]
    for theirs, ours in zip(h100["results"], story["results"], strict=True):
        assert theirs["weights_digest"] == ours["weights_digest"]


def test_plain_lines_are_refused_with_the_cure(cli, tmp_path):
    (lines := tmp_path / "a.json").write_text(cli("--backend", "cpu", "--dtype", "int4").out)
    cli("compare", lines, SMOKE).assert_refused("a.json", "--output NAME.json")


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("weights_digest", lambda value, norm: value[::-1]),
        ("checksum", lambda value, norm: value + 1e-3 * norm),
        ("checksum", lambda value, norm: None),
        ("output_norm", lambda value, norm: value * 1.001),
        ("probes", lambda value, norm: [*value[:3], value[3] + 1e-3 * norm]),
        ("probes", lambda value, norm: value[:3]),
        ("status", lambda value, norm: "fail"),
    ],
)
def test_a_difference_is_named(altered, field, change):
    def alter(report):
        row = report["results"][14]
        row[field] = change(row[field], row["output_norm"])

    run = altered(alter)
    (line,) = [line for line in run.out.splitlines() if "DIFFERS" in line]
    assert run.code == 1
    assert line.startswith("int4 ")
    assert field.removesuffix("s") in line


@pytest.mark.parametrize("field", ["kl", "perplexity", "format_error", "top1", "activations"])
@pytest.mark.parametrize("value", [5, None])
def test_a_figure_that_alone_has_changed_is_a_regression(altered, field, value):
    run = altered(lambda report: report["results"][14].update({field: value}), STORY)
    assert (run.code, f"DIFFERS ({field}" in run.out) == (1, True)


def test_the_masters_perplexity_is_compared(altered):
    assert (
        "DIFFERS (master_perplexity"
        in altered(lambda report: report.update(master_perplexity=5), STORY).out
    )


def test_with_rounded_activations_only_the_loss_must_agree(cli, altered, tmp_path):
    options = "--model", MAMBA, *QUICK, "--dtype", "q4_0", "--activations", "llama.cpp"
    stored = tmp_path / "a.json"
    assert cli(*options, "--output", stored).code == 0
    run = altered(first_row(checksum=1), stored)
    assert (run.code, "SIMILAR" in run.out) == (0, True)
    assert [altered(first_row(kl=5, **other), stored).code for other in ({}, {"checksum": 1})] == [
        1,
        1,
    ]


def test_rounding_is_no_difference(altered):
    def alter(report):
        report["results"][0]["checksum"] += 1e-5 * report["results"][0]["output_norm"]

    assert altered(alter).code == 0


def test_a_dtype_missing_from_either_side(altered):
    run = altered(lambda report: report["results"][0].update(dtype="mxfp4"))
    assert run.code == 1
    assert "MISSING (only in A)" in run.out
    assert "MISSING (only in B)" in run.out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"backend": None, "results": []}, "computed nothing"),
        ({"complete": False}, "incomplete"),
        ({"schema": 2}, "schema 2"),
        ({"command": "bench"}, "bench"),
        ({"results": [3]}, "results"),
    ],
)
def test_unusable_reports_are_refused(altered, changes, cause):
    altered(lambda report: report.update(changes)).assert_refused("b.json", cause)


@pytest.mark.parametrize(
    "name", ["model", "seed", "seq_len", "text", "scale", "fit", "set", "bos", "activations"]
)
def test_other_settings_are_refused(altered, name):
    altered(lambda report: report["settings"].update({name: "other"})).assert_refused(repr(name))


def first_row(**changes):
    return lambda report: report["results"][0].update(changes)


@pytest.mark.parametrize("stored", [CHECK, BENCH], ids=["check", "bench"])
@pytest.mark.parametrize(
    ("change", "worse", "better"),
    [
        (first_row(status="fail"), "FAILS", "1 fixed"),
        (first_row(status="error"), "FAILS", "1 fixed"),
        (first_row(status="skip"), "SKIPPED", "1 fixed"),
        (lambda report: report["results"].pop(), "MISSING", "1 new"),
    ],
)
def test_regressions_and_their_reverse(altered, tmp_path, stored, change, worse, better):
    run = altered(change, stored, "--junit", tmp_path / "j.xml")
    assert (run.code, run.out.count(worse)) == (1, 1)
    (failure,) = ElementTree.parse(tmp_path / "j.xml").findall("testcase/failure")
    assert failure.get("message").startswith(worse)
    run = altered(change, stored, reverse=True)
    assert (run.code, better in run.out) == (0, True)


def test_the_cpu_cannot_stand_in_for_a_gpu(altered):
    run = altered(lambda report: report.update(backend="cpu", device={"name": "a CPU"}), CHECK)
    assert (run.code, "rocm:0     MISSING" in run.out) == (1, True)


@pytest.mark.parametrize(
    ("percent", "options", "code"),
    [(9, (), 0), (11, (), 1), (11, ("--max-slowdown", "12%"), 0), (1, ("--max-slowdown", 0), 1)],
)
def test_a_slowdown_counts_beyond_the_spread(altered, percent, options, code):
    def slow_down(report):
        row = report["results"][1]
        row["seconds"] *= 1 + row["spread"] + percent / 100

    run = altered(slow_down, BENCH, *options)
    assert (run.code, run.out.count("SLOWER")) == (code, code)


def test_a_bench_by_the_first_release_is_a_baseline(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(HostBackend, "flush_bytes", 1 << 16)
    subject = "--op", "linear", "--shape", "256x512", "--tokens", "1,16", "--dtype", "int4,f16"
    cli("bench", "--backend", "cpu", *subject, "--repeats", 1, "--output", tmp_path / "b.json")
    run = cli("compare", BENCH, tmp_path / "b.json", "--max-slowdown", 1e9, "--format", "json")
    assert [row["status"] for row in run.json["results"]] == ["same"] * 4


def test_comparisons_that_could_show_nothing_are_refused(altered, cli):
    def every_row(**changes):
        return lambda report: [row.update(changes) for row in report["results"]]

    altered(every_row(seconds=None), BENCH, reverse=True).assert_refused("no time")
    assert altered(every_row(seconds=None), BENCH).code == 1
    altered(every_row(status="skip"), CHECK, reverse=True).assert_refused("no check that passed")
    altered(lambda report: report["settings"].update(shape=[1, 1]), BENCH).assert_refused("shape")
    cli("compare", CHECK, BENCH).assert_refused("`check`", "`bench`")
    cli("compare", CHECK, CHECK, "--max-slowdown", 5).assert_refused("--max-slowdown")
