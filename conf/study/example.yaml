# @package _global_
# Which buys the most held-out success per hour: a faster kernel, faster rollouts, Dr. GRPO, a larger group or a
# curriculum? The study takes about 100 minutes on two CPU cores.
defaults:
  - default
  - override /task: minimum_mixed
  - _self_

hydra:
  sweeper:
    params:
      optimizer.lr: 2e-5,4e-5,8e-5

budget:
  hours: 2.7
  run_hours: 0.025
  contingency: 0.01
sampling:
  prompts_per_step: 4
# One problem of each of the task's 32 levels. Runs differ far more than items do, so the hours go to seeds.
eval:
  items: 32
  dev_items: 32

study:
  metric: curve
  looks: 2
  seeds: [0, 1, 2, 3, 4]
  tune: [optimizer.lr]
  timing_repeats: 4
  stage1:
    plain: [kernel=reference, rollout=transformers]
    fused_kernel: [kernel=fused, rollout=transformers]
    forked_rollouts: [kernel=fused, rollout=forked]
  against:
    forked_rollouts: fused_kernel
  stage2:
    grpo: []
    dr_grpo: [objective=dr_grpo]
    group_16: [sampling.group_size=16]
    curriculum: [sampling=curriculum]
    # A control with a known effect: its rewards say nothing about the answer, so it must come out worse.
    random_reward: [reward=random, optimizer.lr=1e-5]
