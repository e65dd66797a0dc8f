defaults:
  - /shipped.kernel.reference@_here_
