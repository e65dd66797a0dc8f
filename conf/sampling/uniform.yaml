_target_: ablation.sampling.uniform.UniformSampler
