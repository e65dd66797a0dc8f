defaults:
  - /shipped.kernel.trl@_here_
