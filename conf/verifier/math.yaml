_target_: ablation_verifiers.MathVerifier
seconds: 0.7
random_reward: null
