"""What a rank's process asks of torch's CUDA side, which is a mock here."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from skyrl_core.placement.layout import Layout
from skyrl_core.placement.roles import rl_roles
from skyrl_core.runtime import learner_actor
from skyrl_core.runtime.variables import rank_variables
from tests.support.configs import quick_config

CONFIG = quick_config(["+recipe=terminal_bench_8gpu"])
LAYOUT = Layout(rl_roles(CONFIG), "cuda", "bfloat16", "ipc", True, True, cpus_per_node=32, kv_cache_bytes=None)


class Rank(learner_actor.RankActor):
    """It starts without ranks or models."""

    def __init__(self, layout):
        self._config, self._layout, self._learner = CONFIG, layout, Mock()

    def _prepare_to_send(self):
        torch.backends.cuda.enable_cudnn_sdp(False)  # as importing vLLM does

    _join_ranks = _build_learner = Mock()


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := Mock())
    cuda.get_device_properties.return_value.total_memory = 50 * 2**30
    return cuda


def test_beside_an_awake_engine_it_keeps_within_its_share_and_gives_its_cache_back(cuda):
    rank = Rank(replace(LAYOUT, rank_gpu_share=0.7))
    rank.start("", 0)
    cuda.set_per_process_memory_fraction.assert_called_once_with(pytest.approx(0.69))
    rank.make_room(keep_weights=True)
    assert cuda.empty_cache.called and not rank._learner.parking.mock_calls


def test_otherwise_it_has_the_whole_gpu_and_cudnns_attention(cuda):
    Rank(LAYOUT).start("", 0)
    assert not cuda.set_per_process_memory_fraction.called
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_ranks_of_a_node_divide_its_cores():
    assert rank_variables(LAYOUT)["OMP_NUM_THREADS"] == "8"
