defaults:
  - /shipped.sampling.curriculum@_here_
