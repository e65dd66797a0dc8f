_target_: ablation_kernels.TritonKernel
chunk_rows: null
