# A key that no file here sets has its default in ablation/config/, which gives Hydra `shipped.*`. `ablate --cfg job` lists all.
defaults:
  - shipped.keys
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

model:
  name: ???
