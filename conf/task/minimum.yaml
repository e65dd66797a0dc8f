# @package _global_
task:
  _target_: ablation.tasks.minimum.Minimum
decoding:
  max_tokens: 6
  stop: ["\n"]
