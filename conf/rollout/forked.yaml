_target_: ablation.rollout.forked.ForkedRollout
max_rows: 256
cache_gb: null
