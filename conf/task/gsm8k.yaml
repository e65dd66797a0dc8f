# @package _global_
defaults:
  - file
  - _self_

task:
  dataset: openai/gsm8k
  subset: main
  template: "{problem}\nReason step by step, and put the final answer in \\boxed{}."
# Qwen2.5 typically answers in about 300 tokens, and an answer that is cut off counts as wrong.
decoding:
  max_tokens: 768
eval:
  items: null
