"""A verdict that the runs do not carry is withheld, and one that may mislead says so."""

import json
from dataclasses import replace

import pytest

from ablation.cli.terminal import show_single_result
from ablation.report.build import write_report
from ablation.storage.files import write_text

pytestmark = pytest.mark.usefixtures("blank_figures")

BASELINE, WORSE = (0.6, 0.61, 0.62), (0.43, 0.45, 0.44)


def judged(made):
    report = write_report(made.folder)
    (found,) = json.loads((made.folder / "verdict.json").read_text())["comparisons"]
    return found, " ".join(report.sentences)


def study_with(make_study, own, usual=None, successes=WORSE, **settings):
    made = make_study(stage2=["baseline", "arm"], **settings).check()
    for seed in range(3):
        made.run("baseline", seed, BASELINE[seed], **usual or {})
        made.run("arm", seed, successes[seed], **own)
    return made


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"lost_share": 0.5}, "paused or kept waiting 50% of the time"),
        ({"other_gpu_processes": 1}, "shared its GPU"),
        ({"probe_gflops": 28.0}, "56% of the other runs' rate"),
    ],
)
def test_an_arm_that_did_not_get_its_device_is_not_called_worse(make_study, own, cause):
    found, _ = judged(study_with(make_study, own, {"lost_share": 0.02, "probe_gflops": 50.0}))
    assert (found["verdict"], found["decided"]) == (None, False)
    assert found["unmatched_seeds"] == found["unfair_seeds"] == [0, 1, 2]
    assert "did not get its device" in found["reason"] and cause in found["sentence"]


def test_arms_that_starved_alike_still_compare_and_say_that_they_starved(make_study):
    found, _ = judged(study_with(make_study, {"lost_share": 0.5}, {"lost_share": 0.48}))
    assert found["verdict"] == "worse" and "did not get its device" in found["sentence"]


def test_a_slow_run_that_took_all_its_steps_is_matched(make_study):
    found, _ = judged(study_with(make_study, {"lost_share": 0.5}, budget={"steps": 12}))
    assert (found["verdict"], found["unmatched_seeds"]) == ("worse", [])


def test_stored_runs_whose_verifier_gave_other_numbers_get_no_verdict(make_study):
    found, spoken = judged(study_with(make_study, {"graded_scores": (2.0,)}))
    assert (found["verdict"], found["follow_up"]) == (None, None) and "other than 0 and 1, such as 2," in spoken


def test_a_reward_that_never_varied_is_flagged_beside_the_verdict(make_study):
    found, spoken = judged(study_with(make_study, {"contrast_rate": 0.0}))
    assert "No group of arm had rewards that differed" in found["sentence"] and "check the reward" in spoken
    found, spoken = judged(study_with(make_study, {"contrast_rate": 0.01}))
    assert "rewards that differed" not in found["sentence"] + spoken


def test_a_single_run_whose_reward_never_varied_ends_with_a_warning(make_study, capsys):
    made = make_study(single="baseline").check()
    made.run("baseline", 0, 0.2, contrast_rate=0.0)
    show_single_result(made.read())
    assert "Warning: no group of the run had rewards that differed" in capsys.readouterr().out


def test_runs_scored_by_two_releases_are_not_compared_in_silence(make_study):
    found, spoken = judged(study_with(make_study, {"scoring_rule": "a later rule"}))
    assert found["verdict"] is None and "scored by different rules" in found["reason"]
    assert "3 results by a later rule" in spoken
    later = {"scoring_rule": "a later rule"}
    found, spoken = judged(study_with(make_study, later, later))
    assert found["verdict"] == "worse" and "against the base model's" not in spoken


def test_a_single_run_is_not_set_against_a_base_model_of_another_rule(make_study, capsys):
    made = make_study(single="baseline").check()
    made.run("baseline", 0, 0.7, scoring_rule="a later rule")
    show_single_result(made.read())
    printed = capsys.readouterr().out
    assert "It reached held-out success" in printed and "scoring rule changed" in printed and "->" not in printed


def test_identical_steps_take_the_place_of_equivalent(make_study):
    made = study_with(make_study, {}, successes=BASELINE, items=2000)
    assert judged(made)[0]["verdict"] == "equivalent"
    for seed in range(3):
        usual, own = (made.plan.job_folder(made.folder, made.job(arm, seed)) for arm in ("baseline", "arm"))
        write_text(own / "steps.jsonl", (usual / "steps.jsonl").read_text())
    found, _ = judged(made)
    assert (found["verdict"], found["identical_steps"], found["follow_up"]) == (None, True, None)
    assert "steps were identical" in found["sentence"]


def test_variants_of_a_problem_count_once_in_an_interval(make_study):
    widths = []
    for variants in 1, 20:
        made = make_study(stage2=["baseline", "arm"])
        plain = made.evaluation

        def evaluation(success, plain=plain, variants=variants):
            items = tuple(
                replace(item, sampled=(n < 200 * success,) * 4, family=str(n - n % variants))
                for n, item in enumerate(plain(success).items)
            )
            return replace(plain(success), items=items)

        made.evaluation = evaluation
        interval = judged(made.check().train(baseline=[0.5] * 3, arm=[0.6] * 3))[0]["difference"]
        assert interval["mean"] == pytest.approx(0.1)
        widths.append(interval["high"] - interval["low"])
    assert widths[1] > 4 * widths[0]
