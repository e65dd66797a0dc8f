# @package _global_
defaults: [default, _self_]
budget:
  contingency: 0.01
study:
  seeds: [0, 1, 2]
  stage1:
    reference: [kernel=reference]
    fused: [kernel=fused]
    triton: [kernel=triton]
  stage2:
    baseline: []
    dr_grpo: [objective=dr_grpo]
    group_16: [sampling.group_size=16]
    curriculum: [sampling=curriculum]
