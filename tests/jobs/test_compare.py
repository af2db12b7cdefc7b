import json

import pytest

from tests.helpers import DATA, MAMBA, TEXT

SMOKE = DATA / "reports" / "schema-1-smoke.json"
H100 = DATA / "reports" / "schema-1-mamba-h100.json"


@pytest.fixture
def altered(cli, tmp_path):
    def compare(change):
        report = json.loads(SMOKE.read_text())
        change(report)
        (tmp_path / "b.json").write_text(json.dumps(report))
        return cli("compare", SMOKE, tmp_path / "b.json")

    return compare


def test_stored_schema_1_reports_agree_with_today(backend, cli, tmp_path):
    for stored, options in (SMOKE, ()), (H100, ("--model", MAMBA, "--text", TEXT)):
        today = tmp_path / "today.json"
        assert cli(*options, "--backend", backend, "--verify", "off", "--output", today).code == 0
        run = cli("compare", stored, today)
        assert run.code == 0, run.out
        assert "34 of 34 dtypes agree" in run.out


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


@pytest.mark.parametrize("name", ["model", "seed", "seq_len", "text", "scale", "fit", "set"])
def test_other_settings_are_refused(altered, name):
    altered(lambda report: report["settings"].update({name: "other"})).assert_refused(repr(name))
