# Sends each swept key to its stage. `hydra/sweeper=basic` is Hydra's plain grid.
_target_: hydra_plugins.grpo_ablation.StudySweeper
params: null
