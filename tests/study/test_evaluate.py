import pytest

from ablation.records import Evaluation, ItemOutcome
from ablation.study.evaluate import evaluate
from ablation.tasks.prepare import prepare_splits, write_splits


def test_success_and_unbiased_pass_at_k():
    items = (
        ItemOutcome("a", "easy", (True, False, False, False), greedy=True),
        ItemOutcome("b", "hard", (False,) * 4, greedy=False),
    )
    evaluation = Evaluation(items, {}, (), 0.0)
    assert (evaluation.success(), evaluation.success("greedy")) == (0.125, 0.5)
    assert [[item.pass_at(k) for k in (1, 2, 4)] for item in items] == [[0.25, 0.5, 1], [0, 0, 0]]
    with pytest.raises(ValueError, match="pass@5"):
        items[0].pass_at(5)


def test_evaluation_is_the_same_for_every_arm(load_tiny, tmp_path):
    config, policy = load_tiny("eval.items=40", "eval.dev_items=3")
    splits = prepare_splits(config)
    write_splits(splits, tmp_path)
    other, _ = load_tiny("eval.items=40", "rollout=transformers", "sampling.group_size=16")
    first, second = (evaluate(each, policy, tmp_path, "held_out") for each in (config, other))
    assert (first.items, first.outcomes, first.examples) == (second.items, second.outcomes, second.examples)
    assert [item.id for item in first.items] == [problem.id for problem in splits.held_out[:40]]
    assert sum(first.outcomes.values()) == 40 * config.eval.samples
    assert [item.id for item in evaluate(config, policy, tmp_path, "dev").items] == [p.id for p in splits.dev[:3]]
