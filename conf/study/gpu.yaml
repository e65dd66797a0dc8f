# @package _global_
# Qwen2.5 1.5B on GSM8K: 18 runs in a day on one 80 GB GPU.
defaults:
  - default
  - override /model: qwen2_5_1_5b
  - override /task: gsm8k
  - override /budget: gpu_day
  - _self_

optimizer:
  lr: 2.0e-6

study:
  seeds: [0, 1, 2]
  stage1:
    fused: [kernel=fused]
    triton: [kernel=triton]
  stage2:
    baseline: []
    dr_grpo: [objective=dr_grpo]
    group_16: [sampling.group_size=16]
    curriculum: [sampling=curriculum]
