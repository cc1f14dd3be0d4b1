"""The device meshes and the process groups that a `Mesh` stands for."""

from datetime import timedelta
from functools import cache, cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from skyrl_core.mesh import Mesh


class DeviceMeshes:
    """One model's meshes. Each is made when it is first read, which is a collective of all ranks."""

    def __init__(self, mesh: Mesh, device: str, timeout_sec: float) -> None:
        self._mesh = mesh
        self._device = device
        self._timeout_sec = timeout_sec
        self._ranks = dist.get_world_size()
        assert mesh.fits(self._ranks), f"{mesh} does not fit {self._ranks} ranks"

    @cached_property
    def dense(self) -> DeviceMesh:
        """The mesh over which FSDP shards a weight that nothing else divides."""
        return self._copies()

    @cached_property
    def tensor(self) -> DeviceMesh:
        """The mesh whose last dimension, `split`, divides a matrix. FSDP shards each part over the others."""
        return self._copies(split=self._mesh.tensor)

    @cached_property
    def experts(self) -> DeviceMesh:
        """The mesh whose last dimension, `split`, divides a layer's experts. FSDP shards each part over the others."""
        return self._copies(split=self._mesh.experts)

    @cached_property
    def alone(self) -> DeviceMesh:
        """The mesh of this rank alone."""
        return DeviceMesh.from_group(process_group(1, 1, self._timeout_sec), self._device)

    @property
    def context_group(self) -> ProcessGroup | None:
        """The ranks that have the same part of a matrix and other tokens of the same row, if there are several."""
        mesh = self._mesh
        return process_group(mesh.context, mesh.tensor, self._timeout_sec) if mesh.context > 1 else None

    def _copies(self, split: int = 1) -> DeviceMesh:
        sizes = {"shard": self._mesh.shards(self._ranks) // split}
        if (replicas := self._mesh.replicas(self._ranks)) > 1:
            sizes = {"replicate": replicas} | sizes
        if split > 1:
            sizes["split"] = split
        return self._build(**sizes)

    def _build(self, **sizes: int) -> DeviceMesh:
        ranks = torch.arange(self._ranks).view(*sizes.values())
        groups = [process_group(*each, self._timeout_sec) for each in zip(ranks.shape, ranks.stride(), strict=True)]
        group = groups if len(groups) > 1 else groups[0]
        return DeviceMesh.from_group(group, self._device, ranks, mesh_dim_names=tuple(sizes))


def process_group(size: int, stride: int, timeout_sec: float) -> ProcessGroup:
    """Returns this rank's group of `size` ranks that lie `stride` apart. Its first use is a collective of all ranks."""
    world: Any = dist.group.WORLD
    return world if size == world.size() else _subgroup(world, size, stride if size > 1 else 1, timeout_sec)


@cache  # all models share their groups, since each takes buffers on the GPU
def _subgroup(world: ProcessGroup, size: int, stride: int, timeout_sec: float) -> ProcessGroup:
    members = torch.arange(world.size()).view(-1, size, stride).transpose(1, 2).reshape(-1, size)
    own, _ = dist.new_subgroups_by_enumeration(members.tolist(), timeout=timedelta(seconds=timeout_sec))
    assert isinstance(own, ProcessGroup)
    return own


def host_group(device: torch.device, timeout_sec: float) -> ProcessGroup:
    """Returns a group of all ranks for tensors on the host. Its first use is a collective."""
    world: Any = dist.group.WORLD
    return world if device.type == "cpu" else _gloo_group(world, timeout_sec)


@cache
def _gloo_group(world: ProcessGroup, timeout_sec: float) -> ProcessGroup:
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_sec))
    return group


def fsdp_dimensions(mesh: DeviceMesh) -> DeviceMesh:
    """Returns a mesh without its `split` dimension."""
    assert mesh.mesh_dim_names
    return mesh[mesh.mesh_dim_names[:-1]]
