# @package study
metric: sampled
margin: 0.02
seeds: []
stage1: {}
stage2: {}
looks: 1
tune: []
tune_seeds: 2
prior: null
timing_repeats: 5
head_timing_share: 0.02
workers: null
fork_server: true
device_memory_gb: null
measured: null
wait: true
step_sbatch: {}
