_target_: ablation.rollout.forked.ForkedRollout
max_rows: 256
cache_gb: null
fixed_step: null # decode in steps of one fixed shape; null does so on a GPU, and shares branches on a CPU
capture: true # on a GPU, replay the fixed step as a CUDA graph
