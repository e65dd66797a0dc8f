defaults:
  - /shipped.update.dense@_here_
