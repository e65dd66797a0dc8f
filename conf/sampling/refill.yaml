_target_: ablation.sampling.refill.RefillSampler
rounds: 3
