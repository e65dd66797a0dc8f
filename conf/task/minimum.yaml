# @package _global_
defaults:
  - override /verifier: number

task:
  _target_: ablation.tasks.minimum.minimum
  numbers: 4
  digits: 2
  sizes: {train: 4096, dev: 256, held_out: 512}
  template: "{problem} ="
  chat: false
  examples:
    - {problem: "min(8, 3, 5)", completion: "3"}
decoding:
  max_tokens: 6
  stop: ["\n"]
