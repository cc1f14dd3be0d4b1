"""The digests by which an engine's tensors are compared with the learner's."""

import pytest
import torch

from skyrl_core.weight_sync.digest import placement_digest


def digest_of(*parts, is_ordered, dtype, expert=(300, 50)):
    views = [
        {"tensor": index, "offset": 0, "shape": part.shape, "stride": part.stride()} for index, part in enumerate(parts)
    ]
    return placement_digest(
        {"dtype": dtype, "is_ordered": is_ordered, "targets": [{"shape": expert}]}, views, parts.__getitem__
    )


@pytest.mark.parametrize(("dtype", "integers"), [("float32", torch.int32), ("bfloat16", torch.int16)])
def test_an_expert_may_be_shuffled_but_may_change_neither_its_place_nor_a_bit(dtype, integers):
    torch.manual_seed(0)
    sent = torch.randn(4, 300, 50)
    expected = digest_of(*sent.view(8, 150, 50), is_ordered=False, dtype=dtype)  # a gate and an up matrix for each
    held = sent.to(getattr(torch, dtype)).flatten(1)[:, torch.randperm(300 * 50)]
    assert digest_of(*held, is_ordered=False, dtype=dtype) == expected
    assert digest_of(*held[[0, 2, 1, 3]], is_ordered=False, dtype=dtype) != expected
    for index, change in ((5, 1), (6, -1)):  # the second restores the plain sum
        held.view(integers)[1, index] += change
        assert digest_of(*held, is_ordered=False, dtype=dtype) != expected


def test_other_tensors_must_keep_their_order():
    sent = torch.arange(12.0).view(3, 4)
    expected = digest_of(sent.T, is_ordered=True, dtype="float32")
    assert digest_of(sent.T.contiguous(), is_ordered=True, dtype="float32") == expected
    assert digest_of(sent, is_ordered=True, dtype="float32") != expected
