# @package study
# The defaults of ablation/config/study.py.
