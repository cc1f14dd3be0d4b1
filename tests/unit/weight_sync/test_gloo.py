"""gloo's way through host memory, for a tensor that is on another device."""

from unittest.mock import Mock

import torch

from skyrl_core.weight_sync import gloo


def test_a_receiver_fills_its_buffer_without_reading_it(monkeypatch):
    for name in ("StatelessProcessGroup", "PrefixStore", "ProcessGroupGloo"):
        monkeypatch.setattr(gloo, name, Mock())
    gloo.ProcessGroupGloo().broadcast = lambda staged, src: (staged.fill_(7), Mock())[1]
    buffer = torch.empty(3, dtype=torch.uint8, device="meta")  # reading it would raise
    buffer.copy_ = Mock()
    gloo.GlooCommunicator("", 0, rank=1, world_size=2).broadcast(buffer, src=0)
    assert buffer.copy_.call_args.args[0].tolist() == [7, 7, 7]
