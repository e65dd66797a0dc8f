std_scaling: false
reduction: max_tokens
