_target_: ablation_kernels.FusedKernel
chunk_rows: null
