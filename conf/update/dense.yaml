_target_: ablation.training.dense.DenseUpdate
