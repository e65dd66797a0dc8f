from dataclasses import replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from ablation.bench.contest import StepCost
from ablation.model.policy import load_policy
from ablation.records import Completion, Group, Problem


def group(prompt, rows, rewards):
    return Group(Problem("", "", ""), prompt, tuple(Completion(row, False) for row in rows), rewards)


def test_one_row_costs_what_torch_counts(tiny_config):
    config = tiny_config()
    policy = load_policy(config.model, config.runtime)
    with FlopCounterMode(display=False) as counter:
        policy.model(input_ids=torch.tensor([[3, 4, 5, 6, 7]]), logits_to_keep=3)
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert StepCost.of(policy).rollout([group((3, 4, 5), [(6, 7, 8)], (1.0,))]) == counted


def test_prefixes_count_once_and_groups_without_contrast_need_no_update(tiny_config):
    cost, objective = StepCost(body=100, head=1, trains_weights=True), tiny_config().objective
    useful = group((1, 2), [(3, 4), (3, 5, 6)], (0.0, 1.0))  # reads 1 2 3 5, and predicts from 2 3 5
    flat = group((1, 9), [(3,), (4,)], (0.0, 0.0))  # adds 9, and predicts from it
    assert cost.rollout([useful, flat]) == 2 * 504
    assert cost.update([useful, flat], objective) == 6 * 403
    assert cost.update([useful, flat], replace(objective, beta=0.1, iterations=2)) == 14 * 504
