"""`ablate plan`: a study's arms and their price. It runs nothing and writes nothing."""

from ablation.cli.arms import read_request
from ablation.cli.compose import split_arguments
from ablation.cli.views import show_plan
from ablation.study.planning.draft import draft_plan

_USAGE = """\
usage: ablate plan [key=value ...] [--config-dir DIR]

Shows the arms, allowances and total of the study that `ablate -m` would run with the same arguments.

  ablate plan study=quick
  ablate plan kernel=reference,fused objective=grpo,dr_grpo seed=0,1,2 budget.hours=8"""


def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(_USAGE)
        return 0
    overrides, config_dir = split_arguments([word for word in argv if word not in ("-m", "--multirun")])
    show_plan(draft_plan(read_request(overrides, config_dir), fetch_weights=False).plan)
    return 0
