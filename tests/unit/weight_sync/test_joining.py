"""The deadline on joining a transfer group."""

import threading
from unittest.mock import Mock

import pytest

from skyrl_core.weight_sync import joining, nccl
from tests.support.waiting import wait_until


def test_a_join_that_blocks_is_given_up_and_leaves_its_group_if_it_ever_ends(monkeypatch):
    monkeypatch.setattr(joining, "JOIN_SEC", 0.05)
    last_member = threading.Event()
    communicator = Mock()
    with pytest.raises(TimeoutError, match="not all members joined"):
        joining.join_in_time(lambda: last_member.wait() and communicator)
    last_member.set()
    wait_until(lambda: communicator.destroy.called)


def test_a_joins_own_answer_or_error_is_passed_on():
    communicator = Mock()
    assert joining.join_in_time(lambda: communicator) is communicator
    assert not communicator.destroy.called
    with pytest.raises(TimeoutError, match="the store"):
        joining.join_in_time(Mock(side_effect=TimeoutError("the store")))


def test_vllms_own_way_into_an_nccl_group_has_the_deadline(monkeypatch):
    monkeypatch.setattr(joining, "JOIN_SEC", 0.05)
    last_member = threading.Event()
    monkeypatch.setattr(nccl, "torch", Mock())
    monkeypatch.setattr(nccl, "StatelessProcessGroup", Mock())
    monkeypatch.setattr(nccl, "PyNcclCommunicator", lambda *_, **__: last_member.wait(30) and Mock())
    with pytest.raises(TimeoutError, match="not all members joined"):
        nccl.nccl_common.stateless_init_process_group("127.0.0.1", 0, 0, 2, 0)
    last_member.set()
