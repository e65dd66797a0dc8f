defaults:
  - /shipped.rollout.transformers@_here_
