"""Makes vLLM's scheduler end a request by the rule of the other engines.

vLLM's own stop strings are matched by its own detokenizer, which reads on from the prompt, so they are another rule.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from ablation.model.stops import START, STOPPED, StopRule


@contextmanager
def stopping_by(rule: StopRule) -> Iterator[None]:
    """For the requests that run inside it. The scheduler is in this process, and asks after each new token."""
    if rule.transitions is None:  # the requests' `stop_token_ids` are the whole rule
        yield
        return
    from vllm.v1.core.sched import scheduler
    from vllm.v1.request import RequestStatus

    stock_check, states = scheduler.check_stop, dict[str, int]()

    def check_stop(request: Any, *arguments: Any) -> bool:
        name = request.request_id
        states[name] = rule.step(states.get(name, START), request.output_token_ids[-1])
        if states[name] != STOPPED:
            return stock_check(request, *arguments)
        request.status = RequestStatus.FINISHED_STOPPED
        return True

    with patch.object(scheduler, "check_stop", check_stop):
        yield
