# @package _global_
defaults:
  - override /verifier: number

task:
  _target_: ablation.tasks.arithmetic.arithmetic
  operations: add
  terms: 2
  digits: 2
  sizes: {train: 4096, dev: 256, held_out: 512}
  template: "{problem} ="
  chat: false
  shots: 1
decoding:
  max_tokens: 12
  stop: ["\n"]
