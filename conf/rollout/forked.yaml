defaults:
  - /shipped.rollout.forked@_here_
