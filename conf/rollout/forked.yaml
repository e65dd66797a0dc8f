_target_: ablation.rollout.forked.ForkedRollout
max_rows: 256
cache_gb: null
# It also takes +rollout.fixed_step and +rollout.capture. Listed here, they would reach engines that inherit this file.
