# The resampling of DAPO is `sampling=refill`.
std_scaling: true
reduction: token
epsilon_high: 0.28
