# A control: training rewards are coin flips, and evaluation uses the maths verifier.
defaults:
  - math
  - _self_

random_reward: 0.5
