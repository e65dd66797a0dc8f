import math

import pytest
import torch
from safetensors.torch import save_file

from ablation.errors import UsageError
from ablation.gate import case_files
from ablation.gate.case_files import read_case
from ablation.gate.reference import exact_logprobs
from ablation.gate.run import check_option

MASK = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]])


def tensors(**changes):
    generator = torch.Generator().manual_seed(0)
    clean = {
        "hidden": torch.randn(4, 3, 8, generator=generator),
        "weight": torch.randn(11, 8, generator=generator),
        "tokens": torch.randint(11, (4, 3), generator=generator),
        "mask": MASK.bool(),
        "rewards": torch.tensor([1.0, 0.0, 0.0, 1.0]),
    }
    return {key: value for key, value in (clean | changes).items() if value is not None}


@pytest.fixture
def read(tmp_path):
    def save_and_read(values, **metadata):
        save_file(values, tmp_path / "batch.safetensors", metadata)
        return read_case(tmp_path / "batch.safetensors", group_size=2, beta=0.0)

    return save_and_read


def test_a_file_as_people_save_it_reads_as_a_clean_one(read):
    clean = tensors()
    everyday = tensors(
        mask=MASK,
        tokens=clean["tokens"].where(clean["mask"], -100).int(),
        rewards=clean["rewards"].long(),
        hidden=clean["hidden"].double().where(clean["mask"][..., None], math.nan),
    )
    case = read(everyday, format="pt", temperature="1", frozen="False", softcap="None")
    assert torch.equal(exact_logprobs(case), exact_logprobs(read(clean)))


def test_saved_logits_reach_the_kernel_exactly(read, tiny_config, tmp_path):
    logits = torch.randn(4, 3, 11).bfloat16()
    case = read(tensors(hidden=None, weight=None, logits=logits), temperature="0.5")
    expected = (logits.double() / 0.5).log_softmax(-1).gather(2, case.tokens[..., None])[..., 0]
    torch.testing.assert_close(exact_logprobs(case), expected * MASK)
    overrides = "gate.capture=false", "gate.precisions=[bf16]", "sampling.group_size=4"
    config = tiny_config(*overrides, f"gate.batches=[{tmp_path / 'batch.safetensors'}]")
    result = check_option("kernel", config, tmp_path, tmp_path)
    assert result.passed and "batch.safetensors" in {check.case for check in result.checks}


@pytest.mark.parametrize(
    ("changes", "metadata", "message"),
    [
        ({"mask": None}, {}, "needs the tensors"),
        ({"weight": None}, {}, "hidden and weight, or logits"),
        ({"logits": torch.zeros(4, 3, 11)}, {}, "hidden and weight, or logits"),
        ({"reward": torch.zeros(4)}, {}, "Did you mean 'rewards'"),
        ({"rewards": torch.zeros(3)}, {}, r"rewards must be real and \[B=4\], not \[3\]"),
        ({"weight": torch.zeros(8, 11)}, {}, "hidden must be"),
        ({"tokens": torch.zeros(12).long()}, {}, "tokens must be"),
        ({"tokens": torch.zeros(0, 3).long()}, {}, "tokens must be"),
        ({"old_logps": torch.zeros(4, 2)}, {}, "old_logps must be"),
        ({"tokens": torch.full((4, 3), 11)}, {}, "from 0 to 10"),
        ({"tokens": torch.zeros(4, 3)}, {}, "must be integers"),
        ({"mask": MASK * 2}, {}, "only 0 and 1"),
        ({"rewards": torch.full((4,), math.nan)}, {}, "rewards has a NaN"),
        ({}, {"group_size": "3"}, "not whole groups of 3"),
        ({}, {"group_size": "0"}, "at least 2"),
        ({}, {"temperature": "warm"}, "temperature must be a number"),
        ({}, {"temperature": "NaN"}, "must be finite"),
        ({}, {"temperature": "[" * 100_000}, "temperature must be a number"),
        ({}, {"temprature": "1"}, "Did you mean 'temperature'"),
        ({}, {"beta": "0.1"}, "needs ref_logps"),
        ({}, {"steps": "1000000"}, "steps must be"),
        ({}, {"format_version": "99"}, "later release"),
    ],
)
def test_a_wrong_file_is_refused_by_name(read, changes, metadata, message):
    with pytest.raises(UsageError, match=f"batch.safetensors: .*{message}"):
        read(tensors(**changes), **metadata)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-5], lambda data: b"\xff" * 8 + data[8:]])
def test_a_damaged_file_is_refused(tmp_path, damage):
    save_file(tensors(), path := tmp_path / "batch.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match="Cannot read"):
        read_case(path, 2, 0.0)


@pytest.mark.parametrize("name", ["missing.safetensors", "."])
def test_what_is_not_a_file_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match="Cannot read"):
        read_case(tmp_path / name, 2, 0.0)


def test_size_limits(read, monkeypatch):
    monkeypatch.setattr(case_files, "MAX_LOGIT_TOKENS", 8)
    with pytest.raises(UsageError, match="over 8 unmasked tokens"):
        read(tensors(hidden=None, weight=None, logits=torch.zeros(4, 3, 11)))
    monkeypatch.setattr(case_files, "MAX_FILE_BYTES", 100)
    with pytest.raises(UsageError, match="Save fewer rows"):
        read(tensors())
