# @package _global_
defaults:
  - override /verifier: countdown

task:
  _target_: ablation.tasks.countdown.countdown
  numbers: [3, 4]
  largest: 25
  sizes: {train: 4096, dev: 256, held_out: 512}
  template: '{problem} Use each number once, with + - * / and brackets. Put the expression in \boxed{}.'
