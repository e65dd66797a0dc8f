import pytest

from ablation.bench import contest, summary
from ablation.cli.bench import main
from ablation.errors import UsageError
from ablation.storage.files import read_json


@pytest.fixture(autouse=True)
def quick_matmul(monkeypatch):
    monkeypatch.setitem(contest._MATMUL_SIZES, "cpu", 64)


@pytest.fixture
def bench(tiny_model, tmp_path):
    def run(*arguments):
        path = tmp_path / "new" / "bench.json"
        assert main([*arguments, f"model.name={tiny_model}", "sampling.group_size=2", f"bench.json={path}"]) == 0
        return read_json(path)["shapes"]

    return run


@pytest.fixture
def in_this_process(monkeypatch):
    """A process for each contender would spend the test's time on imports."""
    monkeypatch.setattr(contest, "Apart", lambda factory, *arguments: factory(*arguments))


def test_a_forced_shape_gives_every_contender_the_same_lengths_and_contrast(bench, in_this_process, capsys):
    shapes = bench("step", "bench.shapes=gsm8k_half,task", "bench.repeats=2")
    assert list(shapes) == ["task", "gsm8k_half"]
    contenders, ratios, cost_ratios = shapes["gsm8k_half"].values()
    assert list(contenders) == ["trl", "dense", "fast"]
    for result in contenders.values():
        assert (result["completion_length"], result["contrast_rate"]) == (64, 0.5)
        rollout, verify, update, step = (seconds[1] for seconds in result["seconds"].values())
        assert step == pytest.approx(rollout + verify + update)
    times = [contenders[name]["seconds"]["step"] for name in ("trl", "fast")]
    low, high = sorted(slow / quick for slow, quick in zip(*times, strict=True))
    assert ratios["trl/fast"]["step"] == pytest.approx({"median": (low + high) / 2, "low": low, "high": high})
    assert all(result["completion_length"] < 6 for result in shapes["task"]["contenders"].values())
    shown, ratio = capsys.readouterr().out, cost_ratios["trl/fast"]["step"]
    assert ratio["mean"] == pytest.approx((low * high) ** 0.5) and ratio["low"] < low < high < ratio["high"]
    assert "dense/fast" in shown and "{mean:.2f} [{low:.2f}, {high:.2f}]".format(**ratio) in shown


@pytest.mark.parametrize(("count", "expected"), [(7, (4, 1, 7)), (9, (5, 2, 8)), (20, (10.5, 6, 15))])
def test_the_files_median_keeps_the_sign_tests_bounds(count, expected):
    seconds = {"fast": [2.0] * count, "trl": [2.0 * rank for rank in range(count, 0, -1)]}
    results = {name: contest.Result({"step": times}, [1] * count, 0.5, 1, 1) for name, times in seconds.items()}
    assert tuple(summary.summarise("step", results, 1)["ratios"]["trl/fast"]["step"].values()) == expected


def test_updates_are_timed_on_the_same_batches(bench, in_this_process):
    everyone = "bench.contenders=[trl,dense,fast,fast_x10]"
    some_contrast = ("verifier=random", "decoding.stop=[a,b,c,d,e,f,g,h]")
    shapes = bench("update", "bench.shapes=task,gsm8k_all", "bench.repeats=1", everyone, *some_contrast)
    for shape in shapes.values():
        trl, dense, fast, scaled = (result["needed_flops"][0] for result in shape["contenders"].values())
        assert 0 < trl == dense == fast < scaled / 4
        assert list(shape["ratios"]["fast_x10/fast"]) == ["update"]


@pytest.mark.system
def test_a_contender_has_a_process_and_a_peak_of_its_own(bench):
    ballast = b"x" * 2**30
    result = bench("rollout", "bench.shapes=gsm8k_all", "bench.contenders=fast", "bench.repeats=1")["gsm8k_all"]
    assert 0 < result["contenders"]["fast"]["peak_memory_mb"] < len(ballast) / 2**20
    assert result["ratios"] == {}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Name what to time"),
        ("stpe", "Did you mean 'step'"),
        ("step bench.repeat=2", "Did you mean 'repeats'"),
        ("step bench.repeats=0", "whole number"),
        ("step bench.repeats=²", "whole number"),
        ("step bench.shapes=gsm8k", "gsm8k_all"),
        ("step bench.contenders=", "Choose from"),
        ("step bench.json=.", "can be written"),
        ("step bench.trl_micro_batch=7", "divides"),
        ("step trainer=trl", "contender already"),
    ],
)
def test_a_bad_command_is_refused(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        main(arguments.split())
