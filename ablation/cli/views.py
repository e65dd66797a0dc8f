"""What the commands print. Names and causes are users' text, so nothing is read as markup."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from rich.console import Console

from ablation.study.record.results import RunResult
from ablation.study.record.waves import Addition
from ablation.text import printable

T = TypeVar("T")


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str, screen: Console | None = None) -> None:
    (screen or console()).print(printable(text, keep="\n"))


def under_headings(by_setting: Mapping[str, T]) -> Iterator[T]:
    """Names each setting before what is said of it. A study without settings has the name "", and gets no heading."""
    for name, value in by_setting.items():
        if name:
            say(f"With {name}:")
        yield value
        if name:
            say("")


def show_addition(addition: Addition, screen: Console | None = None, setting: str = "") -> None:
    if addition.choices:
        say("Tuning has chosen on dev.", screen)
    for key in addition.dropped:
        say(f"{key.partition('/')[2]} was dropped.", screen)
    for wave in addition.waves:
        what, size = f"Stage {wave.stage}, look {wave.look}", f"on {len(wave.seeds)} seeds"
        if wave.purpose == "tuning":
            what, size = "Tuning", f"in {len(wave.trials)} runs"
        say(f"{what}{f', with {setting}' if setting else ''}: {', '.join(wave.arms)}, {size}.", screen)
        if wave.rule_changed:
            say("The scoring rule has changed, so the baseline runs again, and only new runs decide this look.", screen)


def success_words(result: RunResult) -> str:
    """How a completed run did."""
    if result.split == "dev":
        return f"dev success {result.dev_success:.3f}"
    final = "" if result.held_out_curve is None else f" over the curve, {result.final_success:.3f} at the end"
    return f"held-out success {result.held_out_success:.3f}{final}"


def in_hours(seconds: float) -> str:
    return f"{seconds / 3600:.3f}"
