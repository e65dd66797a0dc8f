# @package hydra
# Microseconds keep apart two commands that start in the same second.
run:
  dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
sweep:
  dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  subdir: ${hydra.job.num}
