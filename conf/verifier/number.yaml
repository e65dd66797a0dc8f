_target_: ablation_verifiers.NumberVerifier
random_reward: null
