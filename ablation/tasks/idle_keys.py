"""Names the keys of a task that were set, and that change none or only some of its problems."""

import re

from ablation.config.task import PLACEHOLDER, TaskConfig
from ablation.tasks.conversations import has_turn_markers
from ablation.tasks.items import TaskData


def idle_keys(data: TaskData, task: TaskConfig, chat_template: str | None, chat: bool) -> list[str]:
    prompts = [item.prompt for items in data.splits.values() for item in items]
    finished = [prompt for prompt in prompts if not isinstance(prompt, str) or has_turn_markers(prompt)]
    unfinished = sum(not isinstance(prompt, str) and prompt[-1].role == "assistant" for prompt in finished)
    warnings = []

    def warn(keys: dict[str, object], where: str) -> None:
        if given := [f"task.{key}" for key, value in keys.items() if value]:
            warnings.append(f"{', '.join(given)} {'has' if len(given) == 1 else 'have'} no effect {where}.")

    if finished:
        share = "the prompts" if len(finished) == len(prompts) else f"{len(finished):,} of the prompts"
        keys: dict[str, object] = {
            "template": task.template != PLACEHOLDER,
            "system": task.system,
            "examples": task.examples,
        }
        warn(
            keys
            | {
                "shots": task.shots,
                "chat=false": task.chat is False and not all(isinstance(each, str) for each in finished),
            },
            f"on {share}, which are chat messages and are used as they are. Put that text in the messages, or name a "
            "column of plain text in task.prompt_column",
        )
    if unfinished:
        warn({"prefill": task.prefill}, f"on {unfinished:,} prompt(s), which end in a turn of the assistant already")
    else:
        warn({"continue_last_turn": task.continue_last_turn}, "here: no prompt ends in a turn of the assistant")
    arguments = task.chat_template_kwargs or {}
    if not (chat or finished):
        keys = {"chat_template_kwargs": arguments, "chat_date": task.chat_date}
        warn(keys, "on prompts of raw text. Set task.chat=true, with a chat model")
    elif chat_template:
        words = set(re.findall(r"\w+", chat_template))
        keys = {f"chat_template_kwargs.{name}": name not in words for name in arguments}
        warn(keys | {"chat_date": task.chat_date and "strftime_now" not in words}, "in this model's chat template")
    return warnings


def idle_file_keys(task: TaskConfig) -> list[str]:
    """For a task whose problems come from code."""
    instead = {
        "split_column": "give a mapping from train, dev and held_out to records",
        "choice_answers": "give each answer as its option's letter",
    }
    return [
        f"task.{key} has no effect on the problems of {task.target}, which are not read from a file. A task of "
        f"your own can {advice}."
        for key, advice in instead.items()
        if getattr(task, key)
    ]
