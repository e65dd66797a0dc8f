# With TRL's clip. The paper's is far narrower: epsilon 3e-4 and epsilon_high 4e-4.
std_scaling: true
reduction: completion
ratio_level: sequence
