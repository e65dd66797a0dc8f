items: 128
samples: 4
seed: 0
dev_items: 64
dev_points: 0
