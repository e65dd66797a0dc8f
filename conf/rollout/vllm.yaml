_target_: ablation.rollout.vllm.VllmRollout
memory_fraction: 0.3 # of the GPU, for the engine's weights and cache
sleep: true # hand that memory back during each update
eager: false # true skips compilation and CUDA graphs: a quicker start, and slower steps
gap_factor: 10 # stop when the log-prob gap is this many times the trainer's own rounding error; null never stops
