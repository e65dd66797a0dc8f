"""A folder that holds a LoRA adapter, as `model.name`."""

import json
from dataclasses import replace

import pytest
import torch

from ablation.config import LoraConfig
from ablation.errors import UsageError
from ablation.gate.reference import restored_weights
from ablation.gate.trainer import check_trainer
from ablation.model.policy import check_adapter
from ablation.study.planning.model_files import find_model, fingerprint
from ablation.tasks.prepare import prepare_splits
from ablation.training.run import save_model

TOKENS = torch.arange(3, 12)[None]


def saved(policy, folder):
    """Saves it with a changed adapter, and returns its logits."""
    with torch.no_grad(), restored_weights(policy) as shake:
        shake(1.0)
        save_model(policy, folder)
        return policy.model(TOKENS).logits


def test_it_loads_merged_and_can_carry_another_adapter(load_tiny, tmp_path):
    _, base = load_tiny()
    first = saved(load_tiny("model.lora.rank=2")[1], tmp_path / "first")
    config, merged = load_tiny(f"model.name={tmp_path / 'first'}")
    torch.testing.assert_close(merged.model(TOKENS).logits, first, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(first, base.model(TOKENS).logits, atol=0.1)
    assert merged.trainable().keys() == base.trainable().keys() and not merged.has_adapter
    assert prepare_splits(config).train

    second = saved(load_tiny(f"model.name={tmp_path / 'first'}", "model.lora.rank=3")[1], tmp_path / "second")
    for file in (tmp_path / "second").glob("tokenizer*"):
        file.unlink()
    config, stacked = load_tiny(f"model.name={tmp_path / 'second'}")
    torch.testing.assert_close(stacked.model(TOKENS).logits, second, atol=1e-4, rtol=1e-4)
    before = fingerprint(find_model(config.model, fetch_weights=True))
    saved(load_tiny("model.lora.rank=4")[1], tmp_path / "first")
    assert fingerprint(find_model(config.model, fetch_weights=True)) != before


def test_trls_reference_model_holds_the_adapter_too(load_tiny, make_groups, tmp_path):
    saved(load_tiny("model.lora.rank=2")[1], tmp_path)
    config, policy = load_tiny(f"model.name={tmp_path}", "trainer=trl", "objective.beta=1")
    assert all(check.passed for check in check_trainer(config, policy, make_groups([(1, 0, 0, 1)] * 2)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "./gone"}, "is an adapter for another model"),
        ({"base_model_name_or_path": None}, "names no model"),
        ({"peft_type": "IA3"}, "of the kind IA3"),
        ({"base_model_name_or_path": "ITSELF"}, "or on itself"),
    ],
)
def test_an_adapter_without_its_model_is_refused_at_planning(load_tiny, tmp_path, change, message):
    config, policy = load_tiny("model.lora.rank=2")
    save_model(policy, tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change).replace("ITSELF", str(tmp_path)))
    with pytest.raises(UsageError, match=message):
        find_model(replace(config.model, name=str(tmp_path)), fetch_weights=True)


@pytest.mark.parametrize(("targets", "message"), [(("absent",), "does not fit"), (("lm_head",), "Take the head out")])
def test_another_arms_adapter_is_tried_without_loading_the_model_again(load_tiny, targets, message):
    _, policy = load_tiny()
    check_adapter(policy, LoraConfig(rank=2, targets=("q_proj",)))
    with pytest.raises(UsageError, match=message):
        check_adapter(policy, LoraConfig(rank=2, targets=targets))
