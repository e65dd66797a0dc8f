# @package _global_
defaults:
  - minimum
  - _self_

task:
  numbers: [3, 4, 5, 6]
  digits: [1, 2, 3]
