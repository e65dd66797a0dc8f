# @package study
metric: sampled
margin: 0.02
seeds: []
stage1: {}
stage2: {}
timing_repeats: 5
workers: null
wait: true
step_sbatch: {}
