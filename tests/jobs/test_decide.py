import pytest

from dtypesweep import Row
from dtypesweep.jobs.decide import Budget, mark_frontier, parse_size, recommend
from tests.helpers import MAMBA, QUICK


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
