_target_: ablation_verifiers.MathVerifier
seconds: 0.7
