"""The learner's end of vLLM's weight transfer."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import ray
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

import skyrl_core.weight_sync.nccl  # noqa: F401  (which gives joining its deadline)
from skyrl_core.ports import reserved_port
from skyrl_core.weight_sync.abort import AbortSignal
from skyrl_core.weight_sync.gloo import GlooInitInfo
from skyrl_core.weight_sync.ipc import shared_chunks
from skyrl_core.weight_sync.weights import RoundedWeights

_INIT_INFO = {"nccl": NCCLTrainerInitInfo, "gloo": GlooInitInfo}


def _wait(calls: list[Any], abort_signal: AbortSignal) -> None:
    """Waits for calls to engines, and aborts on the first failure, which would block all the other members."""
    try:
        while calls:
            done, calls = ray.wait(calls)
            ray.get(done)
    except ray.exceptions.RayError as error:
        abort_signal.trigger(f"an engine failed: {str(error).strip().splitlines()[-1][:300]}")
        raise


class _TransferClient:
    """The calls that vLLM's sender makes to the engines, each passed on to all of their Ray actors.

    vLLM's own Ray client gives every engine the same rank, so independent engines would collide.
    """

    def __init__(self, engines: Sequence[Any], engine_size: int, abort_signal: AbortSignal) -> None:
        self._engines = engines
        self._engine_size = engine_size
        self.version = 0
        self.abort_signal = abort_signal

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        ranked = zip(count(init_info["rank_offset"], self._engine_size), self._engines)
        self._wait([engine.join_transfer.remote({**init_info, "rank_offset": rank}) for rank, engine in ranked])

    def start_weight_update(self) -> None:
        self._wait([engine.start_update.remote(self.abort_signal) for engine in self._engines])

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._wait([engine.receive_update.remote(update_info) for engine in self._engines])

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self.abort_signal.check()  # an aborted NCCL broadcast returns as if it had worked
        self._wait([engine.finish_update.remote(self.version) for engine in self._engines])

    def _wait(self, calls: list[Any]) -> None:
        _wait(calls, self.abort_signal)


class BroadcastSender:
    """Sends the learner's weights to the engines over NCCL or gloo.

    Every rank builds one and makes the same calls. Rank 0 broadcasts, and the others only help to gather.
    """

    def __init__(self, weights: RoundedWeights, engine_size: int, transport: str, host: str, rank: int) -> None:
        self._weights = weights
        self._engine_size = engine_size
        self._transport = transport
        self._host = host
        self._rank = rank
        self._transfer: Any = None

    def connect(self, engines: Sequence[Any], abort_signal: AbortSignal) -> None:
        """Replaces the transfer group, whose members are fixed. `engines` has None for a slot that is left out."""
        if self._transfer:
            self._transfer.shutdown()
        engines = [engine for engine in engines if engine]
        self._client = _TransferClient(engines, self._engine_size, abort_signal)
        members = 1 + len(engines) * self._engine_size
        with reserved_port(self._host) as port:  # vLLM insists on binding the port itself
            info = _INIT_INFO[self._transport](
                master_address=self._host, master_port=port, world_size=members, rank=self._rank
            )
            self._transfer = WeightTransferTrainerFactory.trainer_init(info, client=self._client, source=self._weights)

    def send(self, version: int, abort_signal: AbortSignal) -> None:
        """Sends all weights to the paused engines. After a failure, the ranks are in step but must connect again."""
        self._client.version = version
        self._client.abort_signal = abort_signal
        with self._weights.one_pass(), abort_signal.aborting(self._transfer.model_update_group):
            self._transfer.send_weights()


class IpcSender:
    """Hands the learner's weights to the engine process that shares this rank's GPU, if there is one.

    Every rank builds one and makes the same calls. The rank of an engine's first process starts and ends its update.
    """

    def __init__(self, weights: RoundedWeights, engine_size: int, rank: int) -> None:
        self._weights = weights
        self._slot, self._process = divmod(rank, engine_size)
        self._engine: Any = None

    def connect(self, engines: Sequence[Any], abort_signal: AbortSignal) -> None:
        """Picks this rank's engine. `engines` has one for each slot, or None where that is lost."""
        self._engine = engines[self._slot] if self._slot < len(engines) else None
        if self._engine and self._process == 0:
            _wait([self._engine.join_transfer.remote({"packed": True})], abort_signal)

    def send(self, version: int, abort_signal: AbortSignal) -> None:
        """Sends all weights to the paused engine. After a failure, the ranks are in step."""
        with self._weights.one_pass():
            try:
                if self._engine:
                    self._send(version, abort_signal)
            except Exception as error:
                abort_signal.trigger(f"a rank failed: {error}")  # now, or the others would never help to end the pass
                raise

    def _send(self, version: int, abort_signal: AbortSignal) -> None:
        engine = self._engine
        if self._process == 0:
            _wait([engine.start_update.remote(abort_signal)], abort_signal)
        for chunk in shared_chunks(self._weights):
            _wait([engine.receive_shared.remote(self._process, chunk, abort_signal)], abort_signal)
        if self._process == 0:
            _wait([engine.finish_update.remote(version)], abort_signal)
