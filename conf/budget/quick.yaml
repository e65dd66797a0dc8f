# Two workers spend it in 12 minutes.
defaults:
  - laptop
  - _self_

hours: 0.4
contingency: 0.01
