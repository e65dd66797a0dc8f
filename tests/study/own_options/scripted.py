"""Options as a user would write them, which are slow or go wrong on request."""

import time
from dataclasses import replace
from pathlib import Path

import torch

from ablation.sampling.uniform import UniformSampler


class ScriptedSampler(UniformSampler):
    """Pauses in each step. From its second step it shows `fault`, until the file `mended` exists."""

    def __init__(self, problems, config, seed, pause, fault, mended):
        super().__init__(problems, config, seed)
        self._pause, self._fault, self._mended = pause, fault, mended

    def collect(self, roll_out):
        time.sleep(self._pause)
        is_first = not self.state()["drawn"]
        groups = super().collect(roll_out)
        if is_first or not self._fault or (self._mended and Path(self._mended).exists()):
            return groups
        if self._fault == "not_a_number":
            return [replace(group, rewards=(float("nan"), *group.rewards[1:])) for group in groups]
        if self._fault == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        raise RuntimeError("[bold]scripted[/] fault")
