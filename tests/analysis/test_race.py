"""The rule of tuning, on made-up scores. A rate is named by its power of two."""

from math import log2

import pytest

from ablation.analysis.race import Race
from ablation.study.record.waves import SHORT_RUNS


def tune(candidates, score, seeds=2, cap=None):
    """Returns the last round, the chosen values, and the cost in whole runs."""
    candidates = list(candidates)
    cap = SHORT_RUNS * (cap or max(7, seeds * len(candidates)))
    short, whole = {index: [score(values, True, 0)] for index, values in enumerate(candidates)}, {}
    while True:
        spent = sum(map(len, short.values())) + SHORT_RUNS * sum(map(len, whole.values()))
        assert spent <= cap
        race = Race(candidates=candidates, short=short, whole=whole, seeds=seeds, margin=0.02, left=cap - spent)
        if (found := race.next_round()).chosen is not None:
            return found, candidates[found.chosen], spent / SHORT_RUNS
        candidates += filter(None, [found.beyond])
        for scores, runs in (short, found.short), (whole, found.whole):
            for index, seed in runs:
                assert len(scores.setdefault(index, [])) == seed
                scores[index].append(score(candidates[index], scores is short, seed))


def rates(*powers):
    return [{"lr": 2.0**power} for power in powers]


def power(values):
    return round(log2(values["lr"]))


def peak_at(best):
    return lambda values, is_short, seed: (0.5 if is_short else 0.8) - 0.05 * abs(power(values) - best)


def test_poor_candidates_get_one_short_run_and_only_two_get_whole_ones():
    _, chosen, cost = tune(rates(*range(-3, 4)), peak_at(1))
    assert (power(chosen), cost) == (1, pytest.approx((7 + 3) / SHORT_RUNS + 2))


@pytest.mark.parametrize("best", [-4, -1, 1, 3, 4])
def test_it_goes_on_past_an_edge_until_the_best_lies_inside(best):
    assert power(tune(rates(-1, 0, 1), peak_at(best))[1]) == best


def test_the_cap_ends_a_climb_without_a_top_and_still_pays_for_the_whole_runs():
    found, chosen, cost = tune(rates(0, 1, 2), lambda values, *_: 0.03 * power(values))
    assert (power(chosen), cost, found.capped) == (14, pytest.approx(29 / 6), False)


@pytest.mark.parametrize(("falls_from", "expected"), [(1, 0), (0, -1)])
def test_early_leaders_that_collapse_later_are_not_chosen(falls_from, expected):
    def score(values, is_short, seed):
        return 0.05 if power(values) >= falls_from and not is_short else peak_at(0.9)(values, is_short, seed)

    assert power(tune(rates(-3, -2, -1, 0, 1, 2), score)[1]) == expected


def test_a_rival_that_wins_at_the_edge_is_challenged_from_beyond_it():
    def score(values, is_short, seed):
        return peak_at(1 if is_short else -1)(values, is_short, seed) - 0.1 * (power(values) > 1)

    assert power(tune(rates(0, 1, 2), score, cap=12)[1]) == -1


@pytest.mark.parametrize("unlucky", [(True, 0), (True, 1), (False, 0), (False, 1)])
@pytest.mark.parametrize("outcome", [0.0, None])
@pytest.mark.parametrize("grid", [(-1, 0, 1), (-1, 0), (0, 1), (-4, -3, -2)])
def test_no_single_run_costs_the_best_candidate_its_place(unlucky, outcome, grid):
    def score(values, is_short, seed):
        return outcome if (power(values), (is_short, seed)) == (0, unlucky) else peak_at(0)(values, is_short, seed)

    assert power(tune(rates(*grid), score)[1]) == 0


@pytest.mark.parametrize("lucky", [(True, 0), (True, 1), (False, 0)])
def test_no_single_run_wins_it_for_another(lucky):
    def score(values, is_short, seed):
        return 1.0 if (power(values), (is_short, seed)) == (1, lucky) else peak_at(0)(values, is_short, seed)

    assert power(tune(rates(-1, 0, 1), score)[1]) == 0


def test_a_duel_that_the_cap_cuts_short_says_so():
    found, chosen, _ = tune(
        rates(-1, 0, 1), lambda v, short, seed: peak_at(-0.1 if short else -1)(v, short, seed), cap=5
    )
    assert found.capped and power(chosen) == -1


def test_equal_scores_keep_the_first_and_search_nowhere():
    _, chosen, cost = tune(rates(0, 1, 2), lambda *_: 0.0)
    assert power(chosen) == 0 and cost < 3


def test_rates_too_low_to_act_are_not_searched_below():
    tried = set()
    tune(rates(-2, -1, 0), lambda values, *_: tried.add(power(values)) or (0.3 if power(values) < 0 else 0.1))
    assert min(tried) == -3


def test_a_dip_beside_rates_too_low_to_act_does_not_end_the_search():
    early = {1: 0.26, 2: 0.38, 3: 0.3}
    assert power(tune(rates(-2, -1, 0), lambda v, *_: early.get(power(v), 0.3 * (power(v) < 1)))[1]) == 2


def test_a_neighbour_that_tied_in_short_runs_gets_a_whole_one():
    def score(values, is_short, seed):
        return ({-1: 0.495, 0: 0.5, 1: 0.49} if is_short else {-1: 0.6, 0: 0.7, 1: 0.8}).get(power(values), 0.1)

    assert power(tune(rates(-2, -1, 0, 1, 2), score)[1]) == 1


def test_candidates_whose_short_runs_said_nothing_are_not_ruled_out():
    def score(values, is_short, seed):
        return None if is_short else (0.5, 0.4, 0.8)[power(values)]

    assert power(tune([{"lr": 2**power} for power in range(3)], score, cap=8)[1]) == 2


def test_sizes_and_options_stay_on_their_grid_while_a_rate_moves():
    grid = [{"lr": lr, "size": size, "way": way} for lr in (1.0, 2.0) for size in (4, 8) for way in "ab"]

    def score(values, is_short, seed):
        return peak_at(3)(values, is_short, seed) + values["size"] / 100 + 0.1 * (values["way"] == "b")

    assert tune(grid, score)[1] == {"lr": 8.0, "size": 8, "way": "b"}
