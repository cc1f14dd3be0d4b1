"""A model is built without memory for its weights."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from skyrl_core.models.architecture import build_model, read_config
from tests.support.memory import MODELS, save_config

LLAMA4 = {"model_type": "llama4_text", "num_local_experts": 128}  # it makes its experts with `zeros`


class NoLargeHostTensors(TorchDispatchMode):
    """Fails before the allocation, which the machine might not survive."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.ops.aten.empty.memory_format, torch.ops.aten.zeros.default):
            assert str(kwargs.get("device")) == "meta" or 4 * torch.Size(args[0]).numel() <= 2**28
        return func(*args, **kwargs)


@pytest.mark.parametrize("config", [MODELS["DeepSeek-V3"], LLAMA4], ids=["deepseek_v3", "llama4"])
def test_large_experts_are_never_allocated_and_buffers_have_values(tmp_path, config):
    with NoLargeHostTensors():
        model = build_model(read_config(save_config(tmp_path, config, num_hidden_layers=4)))
    assert max(weight.nbytes for weight in model.parameters()) > 30e9
    assert all(weight.is_meta for weight in model.parameters())
    assert not any(buffer.is_meta for buffer in model.buffers())
    assert model.model.rotary_emb.inv_freq[0] == 1
