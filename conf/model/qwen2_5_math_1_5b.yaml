name: Qwen/Qwen2.5-Math-1.5B
