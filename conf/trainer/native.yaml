_target_: ablation.training.native.NativeTrainer
