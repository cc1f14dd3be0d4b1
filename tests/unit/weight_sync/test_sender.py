"""The sender's part in making a transfer group."""

import socket
from unittest.mock import Mock

import pytest

from skyrl_core.weight_sync import sender


def test_the_groups_port_stays_taken_until_vllm_binds_it(monkeypatch):
    def join(info, **_):
        with socket.socket() as rival, pytest.raises(OSError, match="in use"):
            rival.bind((info.master_address, info.master_port))
        socket.create_server((info.master_address, info.master_port)).close()

    monkeypatch.setattr(sender.WeightTransferTrainerFactory, "trainer_init", joined := Mock(side_effect=join))
    sender.BroadcastSender(Mock(), 1, "gloo", "127.0.0.1", 0).connect([Mock()], Mock())
    assert joined.called
