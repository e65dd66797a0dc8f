# @package _global_
defaults:
  - file
  - _self_

task:
  dataset: openai/gsm8k
  subset: main
  template: "{problem}\nReason step by step, and put the final answer in \\boxed{}."
decoding:
  max_tokens: 384
