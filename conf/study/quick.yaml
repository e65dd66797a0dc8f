# @package _global_
# A whole study in a quarter of an hour on two CPU cores.
defaults:
  - default
  - override /budget: quick
  - _self_

# A run gets 10 to 35 steps, and in so few this rate did better on the dev split than the default.
optimizer:
  lr: 2.0e-5

study:
  seeds: [0, 1, 2]
  timing_repeats: 4
  stage1:
    reference: [kernel=reference]
    fused: [kernel=fused]
    triton: [kernel=triton]
  stage2:
    baseline: []
    dr_grpo: [objective=dr_grpo]
    group_16: [sampling.group_size=16]
    curriculum: [sampling=curriculum]
