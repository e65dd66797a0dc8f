import io
import os
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing

import pytest

from ablation.bench.apart import Apart


def test_the_object_keeps_its_state_and_its_errors_come_back():
    with closing(Apart(io.StringIO, "abc")) as text:
        assert [text.read(2), text.read(2)] == ["ab", "c"]
        with pytest.raises(ValueError, match="Negative seek"):
            text.seek(-1)


def test_a_process_that_dies_is_an_error_and_not_a_hang():
    with closing(Apart(os._exit, 1)) as dead, pytest.raises(BrokenProcessPool):
        dead.read()
