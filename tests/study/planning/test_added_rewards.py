import pytest

from ablation.errors import UsageError


def test_an_added_arm_whose_reward_is_at_fault_is_refused(rehearse, extend, stored):
    play = rehearse("objective=grpo,dr_grpo", "seed=0")
    play.pass_checks()
    play.train(lambda job: 0.5)
    before = stored(play.study.folder)
    with pytest.raises(UsageError, match="Cannot make a reward of"):
        extend(play, "reward.functions=[trl.rewards.get_soft_overlong_punishment]", "budget.hours=1")
    assert stored(play.study.folder) == before
