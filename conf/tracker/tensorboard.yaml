# Event files go into each run's folder: `tensorboard --logdir STUDY`.
_target_: ablation.training.trackers.TensorBoard
