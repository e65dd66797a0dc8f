max_tokens: 256
max_prompt_tokens: 1024
temperature: 1.0
top_k: 0
top_p: 1.0
stop: []
