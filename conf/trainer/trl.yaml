defaults:
  - /shipped.trainer.trl@_here_
