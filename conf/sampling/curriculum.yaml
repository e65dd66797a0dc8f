_target_: ablation.sampling.curriculum.CurriculumSampler
candidates: 16
explore: 0.125
half_life: 20
cost_weight: 1.0
