defaults:
  - /shipped.trainer.native@_here_
