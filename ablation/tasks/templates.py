"""Turns a problem into a prompt: raw text or chat messages, after any worked examples."""

from collections.abc import Sequence

from ablation.config.task import PLACEHOLDER, TaskConfig, WorkedExample
from ablation.records import Message


class Template:
    def __init__(self, task: TaskConfig, examples: Sequence[WorkedExample], chat: bool) -> None:
        self._text, self._chat = task.template, chat
        self._opening_messages = [Message("system", task.system)] if task.system else []
        self._opening_text = f"{task.system}\n\n" if task.system else ""
        for example in examples:
            asked = self._fill(example.problem)
            self._opening_messages += Message("user", asked), Message("assistant", example.completion)
            shown = asked + ("" if asked[-1:].isspace() else " ") + example.completion
            self._opening_text += shown + ("\n\n" if "\n" in shown else "\n")

    def apply(self, problem: str | tuple[Message, ...]) -> str | tuple[Message, ...]:
        """Chat messages are somebody's finished prompt, and stay as they are."""
        if not isinstance(problem, str):
            return problem
        if self._chat:
            return (*self._opening_messages, Message("user", self._fill(problem)))
        return self._opening_text + self._fill(problem)

    def _fill(self, problem: str) -> str:
        # Not str.format: any other braces, as in \boxed{}, are text.
        return self._text.replace(PLACEHOLDER, problem)
