"""Faults that only a GPU would show, to be planted in the learner. Each function returns a context."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch.distributed as dist

from skyrl_core.learner import attention, logprobs, parallel
from skyrl_core.learner.packing import PackedBatch
from skyrl_core.learner.throughput import ThroughputMeter


def _changing_calls(field, change):
    """Changes one argument of each call of the flash kernel."""
    make_call = attention.Segments._call

    def changed(*arguments):
        call = make_call(*arguments)
        return call._replace(**{field: change(getattr(call, field))})

    return patch.object(attention.Segments, "_call", changed)


def key_places_on_the_host():
    return _changing_calls("key_places", lambda places: places.cpu())


def bounds_in_int64():
    return _changing_calls("query_bounds", lambda bounds: bounds.long())


def longest_sequence_too_short():
    return _changing_calls("max_keys", lambda length: length - 1)


def sources_on_the_host():
    move = PackedBatch.to
    return patch.object(PackedBatch, "to", lambda batch, device: replace(move(batch, device), sources=batch.sources))


def head_in_two_dtypes():
    head = logprobs.linear_head
    return patch.object(logprobs, "linear_head", lambda weight, *others: head(weight.float(), *others))


def host_tensor_in_nccl():
    return patch.object(parallel, "host_group", lambda *_: dist.group.WORLD)


def reading_a_number():
    return patch.object(ThroughputMeter, "add", lambda meter, batch, **_: int(batch.is_real.sum()))


def selecting_by_a_mask():
    return patch.object(ThroughputMeter, "add", lambda meter, batch, **_: batch.position_ids[batch.is_real])


def _copy_each(device, *tensors, **options):
    return [tensor.to(device, **options) for tensor in tensors]


def blocking_copies():
    return patch.object(attention, "to_device", _copy_each)


def copies_from_pageable_memory():
    return patch.object(attention, "to_device", partial(_copy_each, non_blocking=True))
