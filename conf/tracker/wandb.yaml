_target_: ablation.training.trackers.WeightsAndBiases
project: grpo-ablation
entity: null
mode: online  # or offline, for nodes without a network
