"""Nothing in the held-out answers can reach a training step."""

import math
from types import SimpleNamespace

import pytest

from ablation.storage.files import read_lines
from ablation.tasks.prepare import prepare_splits, write_splits
from ablation.tasks.store import read_train

CLOCK = SimpleNamespace(spent=lambda: 0.0, wall_seconds_left=lambda: math.inf, stop_requested=lambda: False)
# A random model ends on the right digit about one time in ten, which gives contrast.
RECIPE = ["task=file", "task.chat=false", "budget.steps=3", "decoding.max_tokens=8", "optimizer.lr=1e-3"]
RECIPE += [f"decoding.stop={[str(digit) for digit in range(10)]}"]


@pytest.mark.parametrize("sampling", ["uniform", "curriculum", "refill"])
def test_changing_every_held_out_answer_changes_no_training_step(sampling, tiny_config, write_rows, tmp_path_factory):
    from ablation.model.policy import load_policy
    from ablation.training.run import train

    def run(changed):
        """One file, so that the split itself is under test too."""
        rows = [
            {"question": f"last digit of {n}", "answer": (n + (f"last digit of {n}" in changed)) % 10}
            for n in range(60)
        ]
        config = tiny_config(*RECIPE, f"sampling={sampling}", f"task.train={write_rows('all.jsonl', rows)}")
        splits, folder = prepare_splits(config), tmp_path_factory.mktemp("run")
        hashes = write_splits(splits, folder)
        policy = load_policy(config.model, config.runtime)
        train(config, policy, read_train(folder), folder, CLOCK)
        steps = [{key: line[key] for key in line if "second" not in key} for line in read_lines(folder / "steps.jsonl")]
        return splits, hashes, (steps, [weight.tolist() for weight in policy.trainable().values()])

    splits, hashes, training = run(changed=set())
    _, other_hashes, other_training = run(changed={problem.prompt for problem in splits.held_out})
    assert other_hashes["held_out"] != hashes["held_out"]
    assert other_training == training
    # The same change to the training answers does show, so the comparison above can fail.
    assert run(changed={problem.prompt for problem in splits.train})[2] != training
