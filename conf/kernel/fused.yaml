defaults:
  - /shipped.kernel.fused@_here_
