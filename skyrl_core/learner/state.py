"""The policy's weights and AdamW's state as a distributed checkpoint, which loads on any number of ranks."""

import json
import threading
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from skyrl_core.files import checksum, write_atomically


class LearnerState:
    """Every method but `check` is a collective."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, timeout_sec: float) -> None:
        self._model, self._optimizer = model, optimizer
        # Writing has collectives too, and they must not mingle with those of the next step.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_sec))
        self._error: BaseException | None = None

    def _tensors(self) -> dict[str, Any]:
        """torch's own helper takes a step to create missing moments, which would shift AdamW's bias correction."""
        weights, moments = dict(self._model.named_parameters()), {}
        for name, weight in weights.items():
            moments[name] = state = self._optimizer.state[weight]
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        return {"model": {name: weight.detach() for name, weight in weights.items()}, "optimizer": moments}

    def save(self, folder: Path) -> None:
        """Returns once the state is copied to host memory. `rank_N.json` appears when rank N's files are on disk."""
        writing: Any = dcp.async_save(self._tensors(), checkpoint_id=folder, process_group=self._group)
        rank = dist.get_rank()

        def finish() -> None:
            try:
                writing.result()
                own = [*folder.glob(f"__{rank}_*"), *[folder / ".metadata"] * (rank == 0)]
                sums = {path.name: checksum(path) for path in own}
                write_atomically(folder / f"rank_{rank}.json", json.dumps(sums).encode())
            except BaseException as error:  # torch's CheckpointException is not an Exception
                self._error = error

        threading.Thread(target=finish, daemon=True).start()

    def check(self) -> None:
        """Raises if a save has failed."""
        if self._error:
            causes = [failure for failure, _ in getattr(self._error, "failures", {}).values()] or [self._error]
            raise RuntimeError(f"a checkpoint cannot be written, as with a full disk or quota: {causes[0]}")

    def load(self, folder: Path) -> None:
        dcp.load(self._tensors(), checkpoint_id=folder, process_group=self._group)
