import itertools

import numpy as np
import pytest

from dtypesweep.rounding.mix import Mixes, search_smallest
from dtypesweep.rounding.probes import probe_groups
from dtypesweep.spec.drawn import seeded_master
from dtypesweep.spec.types import mamba


def problem(seed, matrices, unit):
    random = np.random.default_rng(seed)
    sizes = [np.sort(random.integers(1, 1000, 4)) * unit + seed % 2 for _ in range(matrices)]
    return sizes, [random.uniform(1, 9) * (1000 * unit / each) ** 2 for each in sizes]


def total(values, options):
    return sum(each[option] for each, option in zip(values, options, strict=True))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1, 2])
def test_the_mix_is_the_best_that_fits(seed, share):
    sizes, damages = problem(seed, 5, 32)
    least, most = total(sizes, [0] * 5), total(sizes, [3] * 5)
    budget = int(least + share * (most - least))
    mixes = Mixes(sizes, damages, budget)
    chosen = mixes.options(mixes.largest)
    fitting = (o for o in itertools.product(range(4), repeat=5) if total(sizes, o) <= budget)
    assert total(sizes, chosen) <= budget
    assert total(damages, chosen) == pytest.approx(min(total(damages, o) for o in fitting))


def test_a_large_problem_nearly_fills_its_budget():
    sizes, damages = problem(0, 300, 100_003)
    budget = total(sizes, [1] * 300)
    mixes = Mixes(sizes, damages, budget)
    assert 0.99 * budget < total(sizes, mixes.options(mixes.largest)) <= budget


@pytest.mark.parametrize("bias", [0.2, 1, 7])
def test_the_search_corrects_wrong_predictions_in_a_few_measurements(bias):
    sizes, damages = problem(0, 40, 32)
    limit, measured = bias * total(damages, [1] * 40) ** 1.1, []

    def measure(options):
        measured.append(options)
        return bias * total(damages, options) ** 1.1

    chosen = search_smallest(Mixes(sizes, damages, None), limit, measure)
    assert len(measured) <= 6
    assert 0.95 * limit < measure(chosen) <= limit


def test_a_limit_that_nothing_meets_gives_the_best_mix():
    sizes, damages = problem(0, 5, 32)
    assert search_smallest(Mixes(sizes, damages, None), 0.5, lambda options: 1) == [3] * 5


def test_ten_times_the_layers_take_no_more_probes():
    masters = [seeded_master("m", mamba.preset(8, n, 9), 0) for n in (8, 80)]
    shallow, deep = (probe_groups(master, master.matrices) for master in masters)
    assert len(shallow) == len(deep) == 33
    assert sorted(name for group in deep for name in group) == sorted(masters[1].matrices)
