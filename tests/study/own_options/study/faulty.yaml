stage1:
  reference: [kernel=reference]
  fused: [kernel=fused]
stage2:
  baseline: []
  diverges: [sampling.fault=not_a_number]
  runs_out: [sampling.fault=memory]
seeds: []
timing_repeats: 2
workers: 2
wait: true
