defaults:
  - /shipped.sampling.uniform@_here_
