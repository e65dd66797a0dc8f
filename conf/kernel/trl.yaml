_target_: ablation.trl_kernel.TrlKernel
chunk_size: 32768
