# @package _global_
task:
  _target_: ablation.tasks.from_files.read_task
  train: null
  dev: null
  held_out: null
  dataset: null
  subset: null
  revision: null
  train_split: train
  dev_split: null
  held_out_split: null
  prompt_column: null
  answer_column: null
  difficulty_column: null
  key_column: null
  encoding: null
  decimal: null
