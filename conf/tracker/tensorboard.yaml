# Event files go into each run's folder: `tensorboard --logdir STUDY`.
defaults:
  - /shipped.tracker.tensorboard@_here_
