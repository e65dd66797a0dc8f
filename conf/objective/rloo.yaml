std_scaling: false
reduction: completion
leave_one_out: true
ratio_level: product
kl_form: reward
