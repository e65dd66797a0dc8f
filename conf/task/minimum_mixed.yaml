# @package _global_
defaults:
  - minimum
  - _self_

task:
  numbers: [3, 4, 5, 6, 7, 8, 9, 10]
  digits: [1, 2, 3, 4]
decoding:
  max_tokens: 8
