std_scaling: true
reduction: completion
