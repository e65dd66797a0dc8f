# The resampling of DAPO is `sampling=refill`.
std_scaling: true
reduction: token
epsilon_high: ${for_surrogate:clipped,0.28}
