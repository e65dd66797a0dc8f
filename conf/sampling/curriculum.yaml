_target_: ablation.sampling.curriculum.CurriculumSampler
