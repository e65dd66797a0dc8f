metric: sampled
margin: 0.02
