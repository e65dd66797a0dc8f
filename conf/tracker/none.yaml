_target_: ablation.training.trackers.Tracker
