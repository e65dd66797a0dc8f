"""Turns a verifier's verdicts into rewards and outcomes."""

import inspect
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any, SupportsFloat

from ablation.config import VerifierConfig
from ablation.errors import UsageError
from ablation.records import PASS_SCORE, Problem, graded
from ablation.seeds import stream_seed
from ablation_verifiers import Outcome, Verdict

TRUNCATED = "truncated"
MAX_ERRORS, ERROR_WINDOW = 10, 200  # so many errors among so many latest verdicts stop the run

_log = logging.getLogger(__name__)


class VerifierFailed(RuntimeError):
    """The verifier fails so often that rewards no longer mean anything."""


def build_verifier(config: VerifierConfig) -> Callable[..., Any]:
    """A class is built from the option's keys; a function is given them on each call."""
    target = config.resolve()
    try:
        verifier = config.build() if inspect.isclass(target) else partial(target, **config.options)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot build the verifier '{config.name}': {str(error).rstrip('.')}.") from error
    try:
        inspect.signature(verifier).bind(**dict.fromkeys(_arguments(verifier)))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The verifier {config.target} must take `completion` and `answer` by name, and the option's keys: {error}."
        ) from error
    return verifier


def close_verifier(verifier: object) -> None:
    if hasattr(verifier, "close"):
        verifier.close()


def _arguments(verifier: Callable[..., Any]) -> tuple[str, ...]:
    wants_prompt = "prompt" in inspect.signature(verifier).parameters
    return ("completion", "answer", "prompt") if wants_prompt else ("completion", "answer")


class Scorer:
    def __init__(self, config: VerifierConfig, seed: int, training: bool) -> None:
        self._verifier = build_verifier(config)
        self._arguments = _arguments(self._verifier)
        self._name, self._seed = config.target, seed
        self._random_reward = config.random_reward if training else None
        self._recent_errors: deque[str | None] = deque(maxlen=ERROR_WINDOW)  # the problem's id, or None
        self._lock = threading.Lock()
        self.graded_scores: tuple[float, ...] = ()

    def score(self, problem: Problem, texts: Sequence[str | None]) -> tuple[tuple[float, ...], tuple[str, ...]]:
        """Rewards and outcomes of a problem's completions. None is a truncated one, which earns nothing."""
        judged = [(0.0, TRUNCATED) if text is None else self._judge(problem, text) for text in texts]
        rewards = tuple(reward for reward, _ in judged)
        self.graded_scores = graded((*self.graded_scores, *rewards))
        if self._random_reward is not None:
            # Seeded by the group rather than by a counter, so that a resumed run draws the same rewards.
            random = Random(stream_seed(self._seed, "random reward", problem.id, repr(list(texts))))
            rewards = tuple(float(random.random() < self._random_reward and text is not None) for text in texts)
        return rewards, tuple(outcome for _, outcome in judged)

    def close(self) -> None:
        close_verifier(self._verifier)

    def _judge(self, problem: Problem, text: str) -> tuple[float, str]:
        cause = None
        try:
            values = dict(zip(self._arguments, (text, problem.answer, problem.prompt), strict=False))
            reward, verdict = _interpret(self._verifier(**values))
        except Exception as error:
            reward, verdict, cause = 0.0, Verdict(Outcome.ERROR, repr(error)), error
        failed = verdict.outcome == Outcome.ERROR
        with self._lock:
            self._recent_errors.append(problem.id if failed else None)
            errors = [id_ for id_ in self._recent_errors if id_ is not None] if failed else []
        if failed:
            message = f"The verifier {self._name} failed on {problem.source or problem.id}: {verdict.detail}"
            # One bad reference fails a whole group, and says nothing of the verifier.
            if len(errors) >= MAX_ERRORS and len(set(errors)) > 1:
                raise VerifierFailed(
                    f"{message}. That makes {len(errors)} errors in its last {len(self._recent_errors)} verdicts, "
                    "so the run stops. Fix the verifier or the reference answers."
                ) from cause
            _log.warning("%s", message)
        return reward, str(verdict.outcome)


def _interpret(result: object) -> tuple[float, Verdict]:
    if isinstance(result, Verdict):
        return float(result.correct), result
    if not isinstance(result, SupportsFloat) or not math.isfinite(result):
        raise TypeError(f"a verifier returns a bool, a finite number or a Verdict, not {result!r}")
    return float(result), Verdict.of(float(result) >= PASS_SCORE)
