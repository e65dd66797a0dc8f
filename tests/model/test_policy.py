import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from ablation.errors import UsageError
from ablation.gate.kernel_cases import head_shape
from ablation.rollout.engine import build_rollout
from ablation.training.run import save_model
from ablation.training.update import build_update


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("gemma2", {}), ("cohere", {"logit_scale": 0.3}), ("granite", {"logits_scaling": 4.0}), ("phi", {})],
)
def test_the_head_is_the_models_own(load_tiny, make_tiny_model, architecture, changes):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    _, policy = load_tiny(f"model.name={make_tiny_model(architecture, **shape, **changes)}")
    tokens = torch.arange(3, 20)[None]
    torch.testing.assert_close(policy.head().logits(policy.hidden(tokens)), policy.model(tokens).logits)


def test_an_unknown_head_is_refused(load_tiny):
    _, policy = load_tiny()
    policy.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.1)
    with pytest.raises(UsageError, match="trainer=trl"):
        policy.head()


def test_an_adapter_on_the_head_is_refused(load_tiny, make_tiny_model):
    _, policy = load_tiny(f"model.name={make_tiny_model('qwen2')}", "model.lora.rank=2", "model.lora.targets=[lm_head]")
    with pytest.raises(UsageError, match="Take the head out"):
        policy.head()


def test_attention_that_cannot_be_shared_names_the_options_that_work(load_tiny, make_tiny_model):
    model = f"model.name={make_tiny_model('bloom', hidden_size=32, n_layer=1, n_head=4)}"
    config, policy = load_tiny(model)
    with pytest.raises(UsageError, match="update=dense"):
        build_update(config, policy)
    with pytest.raises(UsageError, match="rollout=transformers"):
        build_rollout(config, policy)
    config, policy = load_tiny(model, "update=dense", "rollout=transformers")
    build_update(config, policy)
    assert len(build_rollout(config, policy).sample([(3, 4)], 2, seed=0)[0]) == 2


def test_stop_tokens_are_every_eos_and_the_newline(load_tiny, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 30]}))
    config, policy = load_tiny(f"model.name={folder}")
    assert policy.stop_tokens(config.decoding) == {1, 30, policy.tokenizer.convert_tokens_to_ids("\n")}


def test_a_folder_without_a_model(load_tiny, tmp_path):
    with pytest.raises(UsageError, match="Cannot load model"):
        load_tiny(f"model.name={tmp_path}")


@pytest.mark.parametrize("overrides", [(), ("model.lora.rank=2", "model.lora.targets=[q_proj,v_proj]")])
def test_a_saved_model_loads(load_tiny, tmp_path, overrides):
    _, policy = load_tiny(*overrides)
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight.add_(0.05)
    save_model(policy, tmp_path)
    tokens = torch.arange(3, 12)[None]
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(tokens).logits, policy.model(tokens).logits)


def test_a_fetched_commit_loads_without_the_hubs_client(load_tiny, tiny_model, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny_model, tmp_path / "models--own--tiny" / "snapshots" / ("a" * 40))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    # Making a request's headers already goes online.
    monkeypatch.setattr("huggingface_hub.file_download.build_hf_headers", lambda **_: pytest.fail("It asked the hub."))
    config, policy = load_tiny("model.name=own/tiny", f"model.revision={snapshot.name}")
    assert policy.model.name_or_path == policy.architecture.name_or_path == "own/tiny"
    assert head_shape(config.model) == policy.causal_lm.get_output_embeddings().weight.shape
