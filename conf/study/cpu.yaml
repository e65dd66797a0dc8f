# @package _global_
# From stock TRL to the fast path, then five changes to the algorithm: 55 runs in under 90 minutes on two CPU cores.
defaults:
  - default
  - override /task: minimum_short
  - _self_

budget:
  hours: 2.7
  contingency: 0.01
# Short lists and half the usual prompts, so that stock TRL gets several steps in its allowance.
sampling:
  prompts_per_step: 4
eval:
  dev_items: 32
  dev_points: 4

study:
  looks: 2
  seeds: [0, 1, 2, 3, 4]
  timing_repeats: 4
  stage1:
    trl: [trainer=trl]
    dense: [kernel=reference, update=dense, rollout=transformers]
    fused: [kernel=fused, update=dense, rollout=transformers]
    packed: [kernel=fused, update=packed, rollout=transformers]
    fast: [kernel=fused, update=packed, rollout=forked]
  stage2:
    baseline: []
    dr_grpo: [objective=dr_grpo]
    group_4: [sampling.group_size=4]
    group_16: [sampling.group_size=16]
    curriculum: [sampling=curriculum]
    refill: [sampling=refill]
