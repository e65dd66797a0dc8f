defaults:
  - _self_
  - model: smollm2_135m
  - decoding: default
  - eval: default
  - gate: default
  - verifier: math
  - task: minimum
  - kernel: fused
  - update: packed
  - rollout: forked
  - trainer: native
  - objective: grpo
  - sampling: uniform
  - optimizer: adamw
  - reward: correct
  - tracker: none
  - budget: laptop
  - study: default

seed: 0

# Keys that every option of a group has, so that an option of your own needs only `_target_`.
model:
  name: ???
  revision: null
  lora:
    rank: 0
    alpha: 16
    targets: []
task:
  suites: {}
  prefill: ""
  continue_last_turn: null
  chat_template_kwargs: {}
  chat_date: null
  split_column: null
  answer_lists: null
  choice_answers: null
  ignore_columns: []
  exact_numbers: false
  allow_cheats: false
update:
  token_budget: null
  checkpointing: false
objective:
  _target_: ablation.loss.objective.Objective
  std_scaling: true
  reduction: completion
  epsilon: 0.2
  epsilon_high: null
  beta: 0.0
  iterations: 1
  mask_truncated: false
  importance_cap: null
  minibatches: 1
  entropy_bonus: 0.0
  ratio_level: token
  surrogate: clipped
  leave_one_out: false
  kl_form: loss
sampling:
  group_size: 8
  prompts_per_step: 8
  temperature: null
  max_tokens: null
  levels: []
optimizer:
  lr: 1.0e-5
  max_grad_norm: 1.0
  warmup: 0.0
  schedule: constant
reward:
  correct: 1.0
  format: 0.0
  overlong: 0.0
  random: 0.0
  format_pattern: null
  overlong_share: 0.2
  random_chance: 0.5
  functions: []
  weights: null
  as_messages: null

runtime:
  device: auto
  precision: auto
  devices: 1
  nodes: 1
  threads: null
  checkpoint_seconds: 600
  checkpoint_share: null
  save_model: null
  sharding: none
