"""Gives vLLM's NCCL weight transfer a deadline on joining. Importing this does so, for the sender and for an engine."""

import torch
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import nccl_common
from vllm.utils.nccl import unpinned_nccl_env

from skyrl_core.weight_sync import joining


def join_group(host: str, port: int, rank: int, world_size: int, device: int) -> PyNcclCommunicator:
    """Joins as vLLM does, but gives up on `ncclCommInitRank`, which would wait for a dead member for ever."""

    def join() -> PyNcclCommunicator:
        torch.accelerator.set_device_index(device)  # each thread has its own
        rendezvous = StatelessProcessGroup.create(host, port, rank, world_size, store_timeout=joining.JOIN_SEC)
        return PyNcclCommunicator(rendezvous, device=device)

    torch.accelerator.empty_cache()  # NCCL cannot take its buffers from what torch has cached
    with unpinned_nccl_env():
        communicator = joining.join_in_time(join)
    if communicator.disabled:  # it would skip every broadcast without a word
        raise RuntimeError("vLLM cannot load NCCL, or VLLM_DISABLE_PYNCCL is set")
    return communicator


# vLLM has no hook for this, and users' own servers name the back end `nccl` on their command line.
nccl_common.stateless_init_process_group = join_group
