import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaModel

from ablation.model.attention import own_attention
from ablation.model.layers import decoding_layers, fast_layers, recomputed_layers
from ablation.model.lean import lean_layers
from ablation.model.lean_backbone import lean_backbone
from ablation.model.prefix_tree import PrefixTree, tree_hidden
from ablation_kernels.products import row_major

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
WINDOWED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
KIN = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "mistral": {**SHAPE, "num_key_value_heads": 1, "sliding_window": 3},
    "qwen2": WINDOWED,
    "qwen3": WINDOWED,
}
ROWS = [(3, 4, 5, 6, 7, 8), (3, 4, 9, 10, 11, 12), (13, 5, 4, 3, 8, 8)]
TREE, LENGTH = PrefixTree(ROWS), len(ROWS[0])
ENDS = torch.tensor([path[-1] for path in TREE.paths])


@pytest.fixture
def load(load_tiny, make_tiny_model):
    """A new model's norms are all 1 and its biases 0, which would hide a fault in either."""

    def load(architecture="llama", *overrides):
        _, policy = load_tiny(f"model.name={make_tiny_model(architecture, **KIN[architecture])}", *overrides)
        generator = torch.Generator().manual_seed(0)
        for weight in policy.model.parameters():
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
        return policy

    return load


def stock_ends(policy):
    return policy.hidden(torch.tensor(ROWS))[:, -1]


def gradients(policy, hidden):
    (hidden * torch.arange(hidden.numel()).view_as(hidden).sin()).sum().backward()
    found = {name: weight.grad.to_dense() for name, weight in policy.trainable().items() if weight.grad is not None}
    policy.model.zero_grad()
    return found


@pytest.mark.parametrize(
    "options",
    [*([name] for name in KIN), ["qwen3", "model.lora.rank=2", "model.lora.targets=[q_proj,up_proj]"]],
    ids=str,
)
def test_lean_layers_give_the_stock_states_and_gradients(load, options, monkeypatch):
    monkeypatch.setattr("ablation.model.layers._SMALL_WEIGHT", 1500)  # so that both routes are taken
    policy = load(*options)
    assert len(lean_layers(policy)) == 2
    expected = stock_ends(policy)
    with own_attention(policy), fast_layers(policy):
        trained = tree_hidden(policy, TREE, wanted=ENDS)
    torch.testing.assert_close(trained, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(gradients(policy, trained), gradients(policy, expected), atol=2e-4, rtol=1e-4)
    assert lean_backbone(policy, lean_layers(policy), LENGTH)
    for passes, length in (1, None), (100, LENGTH):  # too few to pack the weights for, and enough
        with torch.inference_mode(), own_attention(policy), decoding_layers(policy, passes, length=length):
            torch.testing.assert_close(tree_hidden(policy, TREE, wanted=ENDS), expected, atol=2e-5, rtol=0)


def test_joined_weights_under_autocast_stay_near_the_model(load):
    policy = load("qwen2", "runtime.precision=bf16")
    expected = stock_ends(policy)
    with torch.inference_mode(), policy.autocast(), own_attention(policy), decoding_layers(policy):
        assert (tree_hidden(policy, TREE, wanted=ENDS) - expected).norm() < 0.03 * expected.norm()


def test_recomputed_layers_are_lean_and_the_last_finishes_only_what_is_wanted(load):
    policy, seen = load(), []
    layers = policy.causal_lm.base_model.layers
    for layer in layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape[1]))
    with recomputed_layers(policy), own_attention(policy):
        for _ in range(2):
            with fast_layers(policy):
                tree_hidden(policy, TREE, wanted=ENDS).sum().backward()
    assert seen == [len(TREE), len(ENDS), len(ENDS), len(TREE)] * 2
    assert not any("forward" in vars(module) for module in policy.model.modules())


@pytest.mark.parametrize(
    "part", ["layers.0.mlp", "layers.0.mlp.up_proj", "layers.0.input_layernorm", "layers.0", "norm", "embed_tokens"]
)
def test_a_hook_inside_the_backbone_still_runs(load, part):
    policy = load()
    policy.causal_lm.base_model.get_submodule(part).register_forward_hook(lambda module, _, output: 2 * output)
    expected = stock_ends(policy)
    with torch.inference_mode(), own_attention(policy), decoding_layers(policy, length=LENGTH):
        torch.testing.assert_close(tree_hidden(policy, TREE, wanted=ENDS), expected, atol=2e-5, rtol=0)


def test_a_backbone_with_another_formula_stays_stock(load, monkeypatch):
    stock = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda self, **given: [1.01 * stock(self, **given)[0]])
    policy = load()
    assert lean_backbone(policy, lean_layers(policy), LENGTH) == {}


def test_angles_that_change_with_the_length_are_not_tabled(load_tiny, make_tiny_model):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    _, policy = load_tiny(f"model.name={make_tiny_model(rope_parameters=rope)}")
    assert (layers := lean_layers(policy)) and lean_backbone(policy, layers, LENGTH) == {}


def test_a_layer_with_another_formula_stays_stock(load, monkeypatch, caplog):
    stock = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, inputs: 1.001 * stock(self, inputs))
    assert lean_layers(load()) == {}
    assert "stock one runs" in caplog.text


def test_the_probe_leaves_the_random_stream_alone(load):
    policy, state = load(), torch.get_rng_state()
    assert lean_layers(policy)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (2, 3), (37, 130)])
def test_row_major_is_contiguous(shape):
    matrix = torch.randn(shape)
    for view in (matrix, matrix.T, matrix[:, ::2].T):
        assert row_major(view).is_contiguous()
        assert torch.equal(row_major(view), view)
