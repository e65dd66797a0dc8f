# Two workers spend it in under 14 minutes.
defaults:
  - laptop
  - _self_

hours: 0.45
contingency: 0.01
