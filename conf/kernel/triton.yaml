defaults:
  - /shipped.kernel.triton@_here_
