"""`ablate bench`: side-by-side timings."""

from ablation.bench.settings import CONTENDERS, SHAPES, read_settings
from ablation.cli.compose import compose_config, split_arguments
from ablation.errors import require, suggest

KINDS = ("step", "update", "rollout", "kernel")

HELP = f"""\
ablate bench step|update|rollout [bench.KEY=VALUE ...] [run settings ...]
  Times stock TRL, the dense path and the configured (fast) path, taking turns on the same work.
  bench.shapes={",".join(SHAPES)}     default: all
  bench.contenders={",".join(CONTENDERS)}        default: the first three; the last has ten times the prompts
  bench.repeats=3                                 2 or more give 95% intervals
  bench.prompts=2                                 prompts in a step of a shape other than the task
  bench.trl_micro_batch=ROWS                      default: by the device and the length of a row
  bench.json=PATH                                 also write every time to a file

ablate bench kernel [bench.KEY=VALUE ...] [run settings ...]
  Times the loss kernels beside the three bare matrix products.
  bench.shapes=model,qwen3_8b,2048x576x49152      default: the configured model's head
  bench.kernels=reference,fused                   default: all
  bench.tokens=N  bench.precision=bf16  bench.repeats=7
"""


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(HELP, end="")
        return 0
    kind = argv[0] if argv else ""
    require(kind in KINDS, f"Name what to time first: ablate bench {'|'.join(KINDS)}. {suggest(kind, KINDS)}")
    arguments, config_dir = split_arguments(argv[1:])
    given, overrides = {}, []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key.startswith("bench."):
            given[key.removeprefix("bench.")] = value
        else:
            overrides.append(argument)
    config = compose_config(overrides, config_dir)
    # torch is imported only now, so that a mistake in the command is refused at once.
    if kind == "kernel":
        from ablation.bench import kernel

        kernel.run(config, given)
    else:
        settings = read_settings(given)
        from ablation.bench import summary

        summary.run(kind, config, settings)
    return 0
