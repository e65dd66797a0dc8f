_target_: ablation_verifiers.ChoiceVerifier
random_reward: null
