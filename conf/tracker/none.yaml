defaults:
  - /shipped.tracker.none@_here_
