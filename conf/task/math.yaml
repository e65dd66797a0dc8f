# @package _global_
defaults:
  - gsm8k
  - _self_

task:
  dataset: DigitalLearningGmbH/MATH-lighteval
  subset: null
  decimal: point
  # Nobody can fix a row of a public data set, so unusable ones are named in a warning and left out.
  skip_invalid: true
  drop_overlap: true
decoding:
  max_tokens: 1024
eval:
  items: 128
