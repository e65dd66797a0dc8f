std_scaling: true
reduction: token
surrogate: cispo
epsilon_high: ${for_surrogate:cispo,5.0} # the cap on the ratio itself
