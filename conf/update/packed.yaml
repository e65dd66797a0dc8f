defaults:
  - /shipped.update.packed@_here_
