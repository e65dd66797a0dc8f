_target_: ablation_verifiers.ExactVerifier
ignore_case: true
