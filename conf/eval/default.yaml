items: 128
samples: 4
curve_samples: 1
seed: 0
dev_items: 64
dev_points: 0
temperature: null
engine: builtin
