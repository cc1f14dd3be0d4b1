"""Methods that vLLM mixes into the worker that holds the model."""

import logging
import multiprocessing
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

import skyrl_core.inference.loader  # which registers its loader in the worker's process
import skyrl_core.weight_sync.gloo
import skyrl_core.weight_sync.ipc
import skyrl_core.weight_sync.nccl  # noqa: F401  (likewise, the transports)
from skyrl_core.inference.engine import Adapter
from skyrl_core.inference.kernels import pass_over_missing_kernels
from skyrl_core.inference.placement import find_placements
from skyrl_core.weight_sync.abort import AbortSignal
from skyrl_core.weight_sync.digest import digest, placement_digest
from skyrl_core.weight_sync.placement import Placement, SentTensor

logger = logging.getLogger(__name__)
pass_over_missing_kernels()  # vLLM imports this module just before it builds the model


class WorkerExtension:
    """The methods that we call in the model's process, through `collective_rpc`.

    Users' own vLLM servers name this class on their command line, so its path and its methods' names must stay.
    """

    rank: int
    device: Any
    model_runner: Any
    vllm_config: Any
    weight_transfer_engine: Any
    _weight_update_active: bool
    _end_weight_update: Any
    _abort_watch: ExitStack | None = None

    def exit_with_parent(self) -> None:
        """Ends this process when its parent does, so that a killed actor leaves no model in memory."""
        parent = multiprocessing.parent_process()
        assert parent is not None

        def watch() -> None:
            parent.join()
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def attempt(self, method: str, *arguments: Any) -> dict[str, Any]:
        """Calls a method that an engine must survive the failure of, and returns its `answer` or its `error`.

        When one process raises, vLLM leaves the others' answers unread, and takes them for those of the next call.
        """
        try:
            return {"answer": getattr(self, method)(*arguments)}
        except Exception as error:
            logger.exception("%s failed", method)
            return {"error": f"{type(error).__name__}: {error}"}

    def answer_ping(self) -> None:
        """Does nothing. That it returns shows that the model's process is not stuck."""

    def watch_alarm(self, file: str, seconds: float | str) -> None:
        """Watches an `AbortSignal` until `leave_update`. It starts first, since no call gets through a transfer."""
        self._abort_watch = ExitStack()
        group = self.weight_transfer_engine.model_update_group
        self._abort_watch.enter_context(AbortSignal(file, float(seconds)).aborting(group))

    def leave_update(self) -> None:
        """Ends an update, finished or not. vLLM would refuse the next one while it thinks that one is active."""
        if self._abort_watch:
            self._abort_watch.close()
        if self._weight_update_active:
            self._end_weight_update(refresh=False)

    def change_receiver(self, backend: str) -> None:
        """Takes weights by another transport from now on."""
        self.weight_transfer_engine.shutdown()
        self.weight_transfer_engine = WeightTransferEngineFactory.create_engine(
            WeightTransferConfig(backend=backend), self.vllm_config, self.device, self.model_runner.get_model()
        )

    def engine_arguments(self) -> dict[str, Any]:
        """Returns the settings that this engine runs with, so that a job can check a server that it did not start."""
        config = self.vllm_config
        multimodal = config.model_config.multimodal_config
        fields = (vars(config.parallel_config) | vars(config.model_config)).items()
        return {name: value for name, value in fields if isinstance(value, int | str)} | {
            "dtype": str(config.model_config.dtype).removeprefix("torch."),
            "language_model_only": multimodal is None or multimodal.language_model_only,
            "enable_return_routed_experts": config.aux_output_config.enabled,
            "enable_prefix_caching": config.cache_config.enable_prefix_caching,
            "weight_transfer_backend": getattr(config.weight_transfer_config, "backend", None),
        }

    def tensor_layout(self, sent: list[SentTensor]) -> dict[str, Placement | None]:
        """Returns where the sent tensors lie in each of this process's weights, or None where that is unknown."""
        return find_placements(self.model_runner.get_model(), sent)

    def digests(self, placements: list[list[Placement]]) -> list[str]:
        """Returns the digests of what this process holds, of placements that are listed as `[process][tensor]`."""
        held = dict(loadable_tensors(self.model_runner.get_model()))
        return [placement_digest(each, each["targets"], held.__getitem__) for each in placements[self.rank]]

    def load_adapter(self, folder: str, version: int) -> list[str]:
        """Loads an adapter, and returns the sorted digests of its tensors.

        vLLM passes over weights whose name fits none of its layers, so only those that it matched are listed.
        """
        request = Adapter(Path(folder), version).request()
        self.model_runner.add_lora(request)
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(request.lora_int_id)
        layers = filter(None, (manager._get_lora_layer_weights(adapter, name) for name in manager.modules))
        pairs = set()  # where keys serve as values too, vLLM applies one pair of matrices twice
        for layer in layers:
            parts = zip(layer.lora_a, layer.lora_b, strict=True) if layer.is_packed else [(layer.lora_a, layer.lora_b)]
            pairs |= {(digest(a), digest(b)) for a, b in parts if a is not None}
        return sorted(each for pair in pairs for each in pair)
