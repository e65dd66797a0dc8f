defaults:
  - laptop
  - _self_

hours: 24
contingency: 0.03
