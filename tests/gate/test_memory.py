import pytest
import torch

from ablation.gate.run import check_option
from ablation.training.packed import PackedUpdate


@pytest.fixture
def with_room_for(tiny_config, make_tiny_model, data, tmp_path, monkeypatch):
    hidden = PackedUpdate.hidden

    def check(layers):
        def limited(update, batch):
            if update.policy.architecture.num_hidden_layers > layers:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            return hidden(update, batch)

        monkeypatch.setattr(PackedUpdate, "hidden", limited)
        config = tiny_config(f"model.name={make_tiny_model('qwen2', num_hidden_layers=3)}", "gate.run_sizes=false")
        return check_option("update", config, data, tmp_path)

    return check


def test_a_gate_without_room_for_the_model_goes_on_with_its_first_layers(with_room_for, tmp_path):
    result = with_room_for(layers=2)
    assert result.passed and "first 2 layers, as the gate ran out of memory" in result.notes[0]
    assert not list(tmp_path.iterdir())


def test_without_room_even_for_those_there_is_no_verdict(with_room_for):
    with pytest.raises(torch.OutOfMemoryError):
        with_room_for(layers=1)
