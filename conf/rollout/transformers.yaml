_target_: ablation.rollout.generate.TransformersRollout
max_rows: 256
