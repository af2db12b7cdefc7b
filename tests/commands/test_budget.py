import json

import pytest

from dtypesweep import DtypesweepWarning, Row, sweep
from dtypesweep.commands.sweep.budget import Budget, mark_frontier, parse_size, recommend
from tests.helpers import MAMBA, QUICK, TEXT


def row(dtype, size, kl, perplexity=10.0, status="pass"):
    fixed = {"bits": 4, "extended": False, "scale": None, "weight_bytes": 1, "bits_per_weight": 4}
    return Row(dtype=dtype, model_bytes=size, kl=kl, perplexity=perplexity, status=status, **fixed)


def rows():
    return [
        row("broken", 1, 0.0, status="fail"),
        row("tiny", 10, 1.0, 30),
        row("worse twin", 20, 0.2, 10.1),
        row("small", 20, 0.1, 11),
        row("beaten", 30, 0.1),
        row("large", 40, 0.0),
        row("equal", 40, 0.0),
    ]


def test_frontier():
    marked = rows()
    mark_frontier(marked)
    assert [r.dtype for r in marked if r.pareto] == ["tiny", "small", "large", "equal"]


@pytest.mark.parametrize(
    ("budget", "best"),
    [
        (Budget(max_kl=0.5), "small"),
        (Budget(max_kl=0), "large"),
        (Budget(max_ppl_increase=5), "worse twin"),
        (Budget(max_size=35), "small"),
        (Budget(max_size=10), "tiny"),
        (Budget(max_kl=2, max_size=50), "tiny"),
        (Budget(max_kl=0.01, max_size=39), None),
        (Budget(max_size=5), None),
    ],
)
def test_recommendation(budget, best):
    assert recommend(rows(), budget, 10.0) == best


def test_sizes():
    sizes = "1.5GB", "2 GiB", "300kb", "7"
    assert [*map(parse_size, sizes)] == [1_500_000_000, 2**31, 300_000, 7]


def test_the_command_names_the_best_or_exits_1(cli):
    sweep = "--model", MAMBA, *QUICK, "--dtype", "int8,int4,int2"
    fits = cli(*sweep, "--max-size", "300kB", "--format", "json")
    assert (fits.code, fits.json["recommended"]) == (0, "int4")
    # The swept matrices alone would fit.
    none = cli(*sweep, "--max-size", "150kB")
    assert none.code == 1
    assert "Recommended: none" in none.out


def test_the_recommendation_names_what_it_depends_on(cli):
    options = "--scale", "group:32", "--fit", "mse", "--set", "*.dt_proj=f16"
    run = cli("--model", MAMBA, *QUICK, "--dtype", "int8", *options, "--max-kl", 1)
    named = "--dtype int8 --scale group:32 --fit mse --set '*.dt_proj=float16', at --seq-len 32"
    assert named in run.out.splitlines()[-1]


def test_a_master_no_better_than_chance_recommends_nothing(cli, tmp_path):
    definition = json.loads((MAMBA / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {token: (7 * number + 3) % 512 for token, number in vocabulary.items()}
    definition["added_tokens"] = []
    (wrong := tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    options = "--tokenizer", wrong, "--dtype", "int8,int2", "--max-kl", 9, "--format", "json"
    run = cli("--model", MAMBA, *QUICK, *options)
    assert (run.code, run.json["recommended"], run.json["master_is_chance"]) == (1, None, True)
    assert "no better than chance" in run.err


def test_few_windows_give_a_wide_interval_and_a_warning():
    options = {"model": MAMBA, "text": TEXT, "backend": "cpu"}
    (whole,) = sweep("int5", **options).results
    (short,) = sweep("int5", max_tokens=256, **options).results
    low, high = short.kl_interval
    assert low < whole.kl < high
    assert high - low > 2 * (whole.kl_interval[1] - whole.kl_interval[0])
    with pytest.warns(DtypesweepWarning, match="inside the 95% interval of int5"):
        sweep("int5", max_tokens=256, max_kl=1.01 * short.kl, **options)
    with pytest.warns(DtypesweepWarning, match="one window"):
        sweep("int5", max_tokens=128, max_kl=1, **options)
