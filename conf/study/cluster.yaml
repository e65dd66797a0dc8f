# @package _global_
# Qwen2.5 1.5B on GSM8K on Slurm: 50 runs of one GPU each, with stock TRL as the outside baseline.
defaults:
  - default
  - override /model: qwen2_5_1_5b
  - override /task: gsm8k
  - override /budget: cluster
  - override /hydra/launcher: submitit_slurm
  - _self_

optimizer:
  lr: 2.0e-6

study:
  seeds: [0, 1, 2, 3, 4]
  stage1:
    trl: [trainer=trl]
    reference: [kernel=reference]
    fused: [kernel=fused]
    triton: [kernel=triton]
  stage2:
    baseline: []
    dr_grpo: [objective=dr_grpo]
    dapo: [objective=dapo]
    refill: [sampling=refill]
    group_16: [sampling.group_size=16]
    curriculum: [sampling=curriculum]
