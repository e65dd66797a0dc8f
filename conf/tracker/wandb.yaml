defaults:
  - /shipped.tracker.wandb@_here_
