_target_: ablation.loss.trl_kernel.TrlKernel
chunk_size: 32768
