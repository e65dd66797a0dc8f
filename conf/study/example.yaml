# @package _global_
# Which buys the most held-out success per hour: a faster kernel, faster rollouts, Dr. GRPO, a larger group, a
# curriculum or easier training data? The study takes about 80 minutes on two CPU cores.
defaults:
  - default
  - override /task: minimum_mixed
  - _self_

budget:
  hours: 3.0
  run_hours: 0.015
  contingency: 0.01
# These runs are too short to tune by a sixth of them. Of 1e-5, 2e-5 and 4e-5, this rate did best on dev in whole runs.
optimizer:
  lr: ${for_adam:4.0e-5}
sampling:
  prompts_per_step: 4
# Two problems of each of the task's 32 levels. Runs differ far more than items do, so the hours go to seeds.
eval:
  items: 64
  samples: 2

study:
  metric: curve
  looks: 2
  seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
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
    # It trains on lists of 3 to 5 numbers, and is judged on lists of 3 to 10, as every arm is.
    short_lists: ["sampling.levels=['3 numbers','4 numbers','5 numbers']"]
    # A control with a known effect: its rewards say nothing about the answer, so it must come out worse.
    random_reward: [reward=random]
