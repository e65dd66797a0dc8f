"""The public way to read a study's folder."""

from ablation.study.record.study import Study, read_study

__all__ = ["Study", "read_study"]
