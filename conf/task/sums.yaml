# @package _global_
defaults:
  - override /verifier: number

task:
  _target_: ablation.tasks.sums.sums
  terms: [4, 5, 6]
  sizes: {train: 4096, dev: 256, held_out: 512}
  template: "{problem}="
  chat: false
decoding:
  max_tokens: 48
