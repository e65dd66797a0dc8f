# A check passes when error <= floor + reference_factor x the reference's own error in the same precision.
# A study hashes this file into its plan before any result exists.
precisions: [fp32, bf16, fp16]
reference_factor: 3.0
floor:          # relative error of a kernel's loss and gradients; absolute error of its log-probs
  fp32: 2.0e-5
  bf16: 4.0e-3
  fp16: 5.0e-4
bias_floor:     # signed error: how much too large or too small a gradient is as a whole
  fp32: 2.0e-6
  bf16: 3.0e-4
  fp16: 4.0e-5
bias_sigmas: 6.0
trajectory_steps: 4

# Updates and rollout engines, against the model's own forward pass in fp32.
model_floor: 1.0e-4     # relative error of the whole gradient
logprob_floor: 1.0e-3   # absolute error of one token's log-prob
engine_factor: 6.0      # in place of reference_factor: an engine may keep its whole state in low precision
false_alarm: 1.0e-6     # the most that a right engine fails the sampling tests by chance

# What is fed to the gate beside its built-in cases.
run_sizes: true         # cases as large as the run's: its vocabulary, width, prompts, rows and micro-batches
capture: true           # a batch from the configured model; false checks a kernel without loading one
prompt_tokens: 8        # of the small cases: the end of each captured prompt that is kept
completion_tokens: 4
samples: 32             # completions of each prompt in the sampling tests
batches: []             # safetensors files of your own, or kept from a failure, for a kernel
groups: null            # a JSON file kept from an update's or a trainer's failure, instead of a new capture
