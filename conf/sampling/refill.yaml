defaults:
  - /shipped.sampling.refill@_here_
