# The defaults of ablation/config/run.py.
