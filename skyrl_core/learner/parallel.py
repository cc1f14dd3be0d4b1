"""How the learner's ranks divide a batch, and the small collectives that put their results together."""

import torch
import torch.distributed as dist
from torch import Tensor

from skyrl_core.learner.device_meshes import host_group, process_group


class ParallelContext:
    """This rank's place among the learner's ranks. Every method is a collective of all of them.

    `sp_size` neighbouring ranks get the same micro-batches, and each has one sequence shard of the row: they
    are the mesh's context and tensor ranks. Those groups are data parallel to each other.

    The numbers travel between the hosts, so no rank waits for its GPU to finish what it has been given.
    """

    def __init__(self, device: torch.device, sp_size: int, timeout_sec: float) -> None:
        self._hosts = host_group(device, timeout_sec)
        self.sp_size = sp_size
        self.sp_group: dist.ProcessGroup | None = None
        if sp_size > 1:
            self.sp_group = process_group(sp_size, 1, timeout_sec)

    def sum(self, number: float) -> float:
        """Returns the sum over all ranks, in float64."""
        total = torch.tensor([number], dtype=torch.float64)
        dist.all_reduce(total, group=self._hosts)
        return total.item()

    def data_parallel_sum(self, number: float) -> float:
        """Returns the sum of a number that the ranks of a sequence-parallel group agree on, with each group's once."""
        return self.sum(number) / self.sp_size

    def max(self, number: int) -> int:
        """Returns the largest of all ranks' numbers."""
        largest = torch.tensor(number)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self._hosts)
        return int(largest)

    def mean(self, numbers: Tensor) -> float:
        """Returns the mean over the elements of all ranks' vectors, or 0 if there are none."""
        sums = torch.tensor([numbers.sum().item(), len(numbers)], dtype=torch.float64)
        dist.all_reduce(sums, group=self._hosts)
        total, count = sums.tolist()
        return total / max(count, 1)
