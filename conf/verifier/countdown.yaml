_target_: ablation_verifiers.CountdownVerifier
random_reward: null
