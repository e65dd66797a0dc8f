from dataclasses import replace
from itertools import product

import pytest

from ablation.analysis.findings import draw_findings
from ablation.analysis.verdicts import judge
from ablation.bench.timing import HeadTiming
from ablation.records import STEPS
from ablation.report.sentences import arm_sentences, follow_up_sentence, notices
from ablation.stats.intervals import Interval, compare
from ablation.storage.files import write_json
from ablation.storage.schema import to_plain
from ablation.study.record.ledger import Ending
from ablation.study.record.results import HELD_OUT

pytestmark = pytest.mark.usefixtures("blank_figures")

BASELINE = [0.5, 0.52, 0.48]


@pytest.fixture
def pair(make_study):
    """A study of a baseline, which has trained, and one arm, which has not."""
    return make_study(stage2=["baseline", "arm"]).check().train(baseline=BASELINE)


def conclude(made, arm="arm", stage=2):
    findings = draw_findings(made.read())
    return findings.comparisons[stage, arm], arm_sentences(findings)[stage, arm]


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.01, 0.2, "better"),
        (-0.2, -0.01, "worse"),
        (-0.01, 0.015, "equivalent"),
        (0.005, 0.015, "equivalent"),
        (0.0, 0.2, "inconclusive"),
        (-0.03, 0.01, "inconclusive"),
    ],
)
def test_verdict_words(low, high, verdict):
    assert judge(Interval((low + high) / 2, low, high), margin=0.02) == verdict


def test_each_stage_is_corrected_for_the_arms_that_it_trains(whole_study):
    study = whole_study[0].read()
    found = draw_findings(study).comparisons
    assert {arm: c.verdict for (_, arm), c in found.items()} == {
        "fused": "better",
        "triton": None,
        "dr_grpo": "equivalent",
        "group_16": "worse",
        "curriculum": "inconclusive",
    }
    assert found[1, "fused"].confidence == 0.95
    tables = [[run.scores("sampled") for run in study.runs if run.result.arm == a] for a in ("baseline", "group_16")]
    assert found[2, "group_16"].difference == compare(*tables, confidence=1 - 0.05 / 3)


def test_a_sentence_says_what_changed_what_was_fixed_and_what_came_of_it(whole_study):
    found, sentence = conclude(whole_study[0], "fused", stage=1)
    assert found.cheaper_update
    assert sentence.startswith("fused passed the gate and differs from reference only in its kernel, with the object")
    assert "update cost per step fell to 0.50\u00d7" in sentence
    assert "no change could be shown in rollout cost and reward contrast" in sentence
    assert "at equal device time was better, 0.710 against 0.510, a difference of +0.200 (95% interval +" in sentence


@pytest.mark.parametrize("checks", [{"failing": ["fused"]}, {"fused_update": 1.0}])
def test_a_kernel_claim_needs_the_gate_and_a_lower_cost(make_study, checks):
    found, sentence = conclude(make_study().check(**checks), "fused", stage=1)
    assert not found.cheaper_update
    assert "fell" not in sentence
    assert ("kernel=fused failed the gate" in sentence) == ("failing" in checks)


def test_the_declared_metric_decides(make_study):
    made = make_study(stage2=["baseline", "arm"], study={"metric": "greedy"}).check()
    made.train(baseline=BASELINE, arm=BASELINE)
    for run in made.read().runs[1::2]:
        items = tuple(replace(item, greedy=True) for item in run.evaluation.items)
        write_json(run.folder / HELD_OUT, replace(run.evaluation, items=items))
    found, sentence = conclude(made)
    assert (found.verdict, found.arm_success) == ("better", 1.0)
    assert "held-out greedy success" in sentence


def test_under_three_pairs_there_is_no_verdict(pair):
    found, sentence = conclude(pair.train(arm=[0.9, 0.92]))
    assert (found.verdict, found.difference, found.missing_seeds) == (None, None, (2,))
    assert "A verdict needs 3 paired seeds, and it has 2. The pair is missing for seed 2." in sentence


def test_a_lost_run_leaves_its_pair_out_and_says_so(make_study):
    made = make_study(stage2=["baseline", "arm"], seeds=4).check().train(baseline=[0.5, 0.1, 0.52, 0.48])
    made.attempt(made.job("arm", 1), 5.0, Ending(status="failed", cause="The node was lost."))
    for seed, success in (0, 0.8), (2, 0.82), (3, 0.78):
        made.run("arm", seed, success)
    found, sentence = conclude(made)
    assert (found.verdict, found.seeds) == (None, (0, 2, 3))
    assert "1 of 8 runs are missing, since they could overturn it" in sentence
    assert found.difference.mean == pytest.approx(0.3)
    assert "The pair is missing for seed 1." in sentence
    assert "1 of 8, of which 1 failed" in notices(draw_findings(made.read()))[0]


@pytest.mark.parametrize(
    ("fields", "notice"), [({"steps": 2}, "No arm took 3 steps a run"), ({"truncation_rate": 0.9}, "90% or more")]
)
def test_what_kept_every_arm_from_learning_comes_before_the_verdicts(make_study, fields, notice):
    made = make_study(stage2=["baseline", "arm"], seeds=1).check()
    made.run("baseline", 0, 0.2, **fields)
    assert notice in notices(draw_findings(made.read()))[-1]
    made.run("arm", 0, 0.5)
    assert not notices(draw_findings(made.read()))


@pytest.mark.parametrize("success", [None, 0.05])
def test_a_collapse_stays_in_the_record_and_is_counted(pair, success):
    found, sentence = conclude(pair.train(arm=[0.8, success, 0.78]))
    assert found.seed_differences == pytest.approx((0.3, (success or 0) - 0.52, 0.3))
    assert (found.verdict, found.arm_collapses, found.baseline_collapses) == ("mixed", 1, 0)
    assert (found.difference.mean, found.arm_success) == pytest.approx((0.3, (1.58 + (success or 0)) / 3))
    assert "1 of 3 runs of arm collapsed and 0 of baseline, so their rates are at most 86% and 63%" in sentence


def test_an_arm_that_diverges_after_steps_like_its_baselines_is_not_called_identical(pair):
    pair.train(arm=[None] * 3)
    for seed in range(3):
        usual, own = (pair.plan.job_folder(pair.folder, pair.job(arm, seed)) / STEPS for arm in ("baseline", "arm"))
        own.write_text("".join(usual.read_text().splitlines(keepends=True)[:2]))
    found, sentence = conclude(pair)
    assert (found.word, found.arm_collapses) == ("worse", 3) and "3 runs of arm diverged." in sentence


@pytest.mark.parametrize(("copied", "verdict"), [((STEPS, HELD_OUT), "equivalent"), ((HELD_OUT,), "inconclusive")])
def test_a_gated_arm_that_repeats_its_baseline_is_equivalent_on_few_items(make_study, copied, verdict):
    made = make_study(items=16).check().train(reference=[0.5, 0.6, 0.4], fused=[0.5, 0.6, 0.4])
    for seed, name in product(range(3), copied):
        usual, own = (made.plan.job_folder(made.folder, made.job(arm, seed)) / name for arm in ("reference", "fused"))
        own.write_text(usual.read_text().replace('"grad_norm": 1.0', '"grad_norm": 1.00001'))
    found, sentence = conclude(made, "fused", stage=1)
    assert found.verdict == verdict
    assert ("repeated its baseline's steps and outcomes" in sentence) == (verdict == "equivalent")


def test_arms_that_solve_nothing_are_not_called_equivalent(make_study):
    made = make_study(stage2=["baseline", "arm"]).check().train(baseline=[0.0] * 3, arm=[0.0] * 3)
    assert (conclude(made)[0].verdict, conclude(made)[0].gain_ruled_out) == ("inconclusive", False)


def test_sixteen_items_that_both_arms_solve_do_not_make_them_equivalent(make_study):
    made = make_study(stage2=["baseline", "arm"], items=16).check().train(baseline=[1.0] * 3, arm=[1.0] * 3)
    found, _ = conclude(made)
    assert found.word == "inconclusive" and found.difference.high == pytest.approx(3 / 16, rel=0.1)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowance_used": 90.0}, "different amounts of time"),
        ({"allowance": 40.0, "allowance_used": 40.0}, "different amounts of time"),
        ({"hardware": {"device": "Other GPU"}}, "different kinds of device"),
    ],
)
def test_a_verdict_that_rests_on_an_unmatched_run_is_withheld(pair, fields, cause):
    pair.train(arm=[0.8, 0.82]).run("arm", 2, 0.78, **fields)
    found, sentence = conclude(pair)
    assert (found.verdict, found.unmatched_seeds, found.unfair_seeds) == (None, (2,), (2,))
    assert cause in found.reason and "not matched in budget or hardware on seed 2" in sentence


@pytest.mark.parametrize(("steps", "verdict"), [(12, "better"), (9, None)])
def test_at_equal_steps_another_device_is_fair_and_fewer_steps_are_not(make_study, steps, verdict):
    made = make_study(stage2=["baseline", "arm"], budget={"steps": 12}).check()
    made.train(baseline=BASELINE, arm=[0.8, 0.82])
    made.run("arm", 2, 0.78, steps=steps, **{"hardware": {"device": "Other GPU"}} if steps == 12 else {})
    assert conclude(made)[0].verdict == verdict


def test_time_that_whole_steps_left_unused_is_said(pair):
    for seed in range(3):
        pair.run("arm", seed, 0.3, steps=2, allowance_used=42.0)
    assert "arm used 70% of its allowance, for 2.0 steps on average." in conclude(pair)[1]


def test_learning_further_is_not_called_a_change_of_contrast(make_study):
    made = make_study().check()
    for seed in range(3):
        made.run("reference", seed, 0.3, steps=3, contrast_rate=0.5)
        made.run("fused", seed, 0.9, contrast_rate=0.2 + seed / 100)
    slow, fast = ([run for run in made.read().runs if run.result.arm == arm] for arm in ("reference", "fused"))
    for behind, ahead in zip(slow, fast, strict=True):
        lines = (ahead.folder / STEPS).read_text().splitlines(keepends=True)
        (behind.folder / STEPS).write_text("".join(lines[:3]))
    assert conclude(made, "fused", stage=1)[0].contrast_difference.mean == 0


def test_equal_steps_are_not_called_equal_time(make_study):
    made = make_study(stage2=["baseline", "arm"], budget={"steps": 12}).check()
    assert "at an equal 12 steps was" in conclude(made.train(baseline=BASELINE, arm=BASELINE))[1]


@pytest.mark.parametrize(
    ("group", "key", "value"),
    [
        ("model", "name", "other/model"),
        ("task", "template", "Solve {problem}"),
        ("verifier", "random_reward", 0.5),
        ("decoding", "temperature", 0.7),
        ("eval", "seed", 1),
        ("held_out", "hash", "cccc"),
        ("model_files", "hash", "cccc"),
        ("model revision", None, "def"),
        ("evaluated items", None, None),
    ],
)
def test_runs_that_differ_in_what_is_frozen_are_not_compared(pair, group, key, value):
    pair.train(arm=[0.8, 0.82])
    config, fields = to_plain(pair.plan.config), {}
    if key == "hash":
        fields["hashes"] = pair.plan.hashes | {group: value}
    elif key:
        fields["config"] = config | {group: config[group] | {key: value}}
    elif value:
        fields["model_revision"] = value
    else:
        pair.items -= 1
    pair.run("arm", 2, 0.78, **fields)
    found, sentence = conclude(pair)
    assert (found.refused, found.verdict, found.difference, found.arm_success) == (True, None, None, None)
    assert sentence.endswith(f"stage2-arm-seed2 differs from the study in what must be frozen: {group}.")
    assert draw_findings(pair.read()).arms[2, "arm"].seeds == (0, 1)


def test_a_key_that_a_later_release_added_refuses_nothing(pair):
    config = to_plain(pair.plan.config)
    del config["model"]["lora"]["alpha"]
    pair.train(arm=[0.8, 0.82]).run("arm", 2, 0.78, config=config)
    assert conclude(pair)[0].verdict == "better"


def test_the_advice_is_to_extend_the_undecided_arms_alone(whole_study):
    findings = draw_findings(whole_study[0].read())
    assert list(findings.follow_ups) == [(2, "curriculum")]
    step = findings.follow_ups[2, "curriculum"]
    assert (step.look, step.seeds, step.runs, step.after_results) == (2, 6, 12, True)
    assert step.hours * 3600 * 0.99 == pytest.approx(12 * 65, rel=0.01)
    assert step.command == f"ablate extend . budget.hours={step.hours}"
    assert f"ablate extend {whole_study[0].folder} budget.hours={step.hours}" in whole_study[1].advice[0]
    assert "6 new seeds alone" in follow_up_sentence(findings, findings.comparisons[2, "curriculum"])


def test_where_items_limit_the_interval_the_advice_says_so(make_study):
    made = make_study(stage2=["baseline", "arm"], items=20).check().train(baseline=[0.5] * 3, arm=[0.6] * 3)
    findings = draw_findings(made.read())
    assert "a new study with" in follow_up_sentence(findings, findings.comparisons[2, "arm"])


@pytest.mark.parametrize(
    ("arm", "word", "ruled_out"),
    [
        ([0.495, 0.5, 0.455], "no gain", True),
        ([0.52, 0.51, 0.5], "inconclusive", False),
        ([0.2, 0.23, 0.18], "worse", True),
    ],
)
def test_ruling_out_a_gain_of_the_margin_is_an_answer(make_study, arm, word, ruled_out):
    made = make_study(stage2=["baseline", "arm"], items=4000).check().train(baseline=BASELINE, arm=arm)
    found, sentence = conclude(made)
    assert (found.word, found.gain_ruled_out, found.decided) == (word, ruled_out, ruled_out)
    assert (found.verdict, "showed no gain as large as 0.02" in sentence) == (
        ("inconclusive", True) if word == "no gain" else (word, False)
    )
    assert bool(draw_findings(made.read()).follow_ups) != ruled_out


@pytest.mark.parametrize(("noise", "known"), [(0.01, True), (0.2, False)])
def test_a_kernel_claim_says_how_much_faster_what_share_and_what_that_is_worth(make_study, noise, known):
    head = HeadTiming("reference", (0.25 * (1 + noise), 0.25 / (1 + noise)) * 4, (0.5,) * 8, (1, 2, 3, 3) * 2)
    found, sentence = conclude(make_study().check(fused_update=0.875, heads={"fused": head}), "fused", stage=1)
    assert (found.head_cost.mean, found.head_share) == pytest.approx((0.5, 0.5 / 3), rel=0.01)
    assert found.head_step_cost.mean == pytest.approx(2.75 / 3, rel=0.01)
    assert "its kernel is 2.00\u00d7" in sentence and "17% of a step" in sentence and "costs 0.92\u00d7" in sentence
    assert ("do not fix that ratio to 5%" in sentence) != known
