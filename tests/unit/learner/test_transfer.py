"""The one buffer in which a micro-batch travels to a GPU."""

from types import SimpleNamespace

import torch

from skyrl_core.learner.transfer import to_device


def test_tensors_of_any_dtype_and_layout_arrive_aligned_in_one_copy(monkeypatch):
    tensors = [
        torch.tensor([[True, False, True]]),
        torch.arange(12).view(3, 4)[:, 1:3],
        torch.zeros(0),
        torch.arange(5, dtype=torch.int16),
        torch.zeros(0, 3, dtype=torch.long),
        torch.tensor([0.1, -2.0], dtype=torch.float64),
    ]
    copies = []
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda size, dtype, pin_memory: empty(size, dtype=dtype))
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _, **options: copies.append(options) or tensor.clone())
    moved = to_device(SimpleNamespace(type="cuda"), *tensors)
    monkeypatch.undo()
    assert copies == [{"non_blocking": True}]
    torch.testing.assert_close(moved, tensors, rtol=0, atol=0)
    assert all(tensor.data_ptr() % 16 == 0 for tensor in moved)
