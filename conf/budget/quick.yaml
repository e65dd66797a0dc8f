# Two workers spend it in 13 minutes.
defaults:
  - laptop
  - _self_

hours: 0.43
contingency: 0.01
