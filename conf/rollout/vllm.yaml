defaults:
  - /shipped.rollout.vllm@_here_
