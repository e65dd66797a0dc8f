# Pre-emption is common on a cluster, so more is set aside for restarts.
defaults:
  - laptop
  - _self_

hours: 200
contingency: 0.1
restarts: 5
