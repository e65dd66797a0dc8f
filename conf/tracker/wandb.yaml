_target_: ablation.training.trackers.WeightsAndBiases
project: null  # WANDB_PROJECT, or else grpo-ablation
entity: null
mode: online  # or offline, for nodes without a network. WANDB_MODE=offline wins over online
