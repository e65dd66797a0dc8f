_target_: ablation.training.packed.PackedUpdate
