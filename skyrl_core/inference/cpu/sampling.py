"""Truncation, seeded sampling and the sampled tokens' records, over `[requests, vocabulary]` logits."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK = 128


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **_: Any) -> Tensor:
    """Sets the logits that top-k and top-p drop to minus infinity, in place.

    vLLM's own fallback sorts the whole vocabulary, which costs as much as a small model's forward pass.
    """
    if k is None and p is None:
        return logits
    best, ids = _top_k(logits, logits.shape[1] if k is None else int(k.max()))
    if k is not None:
        best.masked_fill_(torch.arange(best.shape[1]) >= k[:, None], -torch.inf)
    if p is not None:
        probabilities = best.softmax(-1, dtype=torch.float64)
        mass_before = probabilities.cumsum(-1) - probabilities
        best.masked_fill_((mass_before >= p[:, None]) & (p[:, None] < 1), -torch.inf)
    return logits.fill_(-torch.inf).scatter_(1, ids, best)


def _top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Is `logits.topk(k)`, but searches only the k blocks with the highest maxima, which hold the k best."""
    if logits.shape[1] % _BLOCK or k * _BLOCK >= logits.shape[1]:
        return logits.topk(k)
    blocks = logits.unflatten(1, (-1, _BLOCK)).amax(-1).topk(k, sorted=False).indices
    candidates = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    best, places = logits.gather(1, candidates).topk(k)
    return best, candidates.gather(1, places)


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draws by the inverse distribution function: Gumbel noise's distribution, from one random number a row.

    The number depends only on the request's seed and position, so batching does not change what is sampled.
    """
    temperature = temperatures[slots]
    greedy = temperature == 0
    if apply_temperature:
        logits = logits / temperature.masked_fill(greedy, 1)[:, None]
    keys = zip(seeds[slots].tolist(), positions.tolist(), strict=True)
    uniform = torch.tensor(
        [random.Random(f"{seed}/{position}").random() for seed, position in keys], dtype=torch.float64
    )
    # First a block and then a token in it, since a running sum over the whole vocabulary is slow.
    probabilities = logits.softmax(-1, dtype=torch.float32)
    padding = -logits.shape[1] % _BLOCK
    blocks = (pad(probabilities, (0, padding)) if padding else probabilities).unflatten(1, (-1, _BLOCK))
    block, uniform = _invert(blocks.sum(-1), uniform)
    sampled = block * _BLOCK + _invert(blocks[torch.arange(len(block)), block], uniform)[0]
    return torch.where(greedy, logits.argmax(-1), sampled) if greedy.any() else sampled


def _invert(shares: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Returns for each row the share that its number in [0, 1) falls into, and how far into it."""
    cumulative = pad(shares.cumsum(-1, dtype=torch.float64), (1, 0))
    point = uniform[:, None].clamp(max=1 - 2**-40) * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, point, right=True) - 1
    start = cumulative.gather(1, index)
    end = cumulative.gather(1, index + 1)
    return index[:, 0], ((point - start) / (end - start))[:, 0]


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Returns the logprobs of `[requests, ids]`. vLLM's `logsumexp` is slow on the dropped tokens' infinities."""
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, token_ids.long())


def token_ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
    """Returns for each row how many logits are at least as high as its token's."""
    at_least = logits >= logits.gather(1, token_ids[:, None])
    return torch.tensor([np.count_nonzero(row) for row in at_least.numpy()], dtype=torch.int64)


def kept_sets(logits: Tensor, has_sampled: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens that truncation left in each row: the first `width` ids, a bitmap of all, and their number."""
    kept = np.isfinite(logits.float().numpy())
    kept[~has_sampled.numpy()] = False
    ids = np.zeros((len(kept), width), dtype=np.int32)
    counts = np.zeros(len(kept), dtype=np.int32)
    for index, row in enumerate(kept):
        found = np.flatnonzero(row)
        counts[index] = len(found)
        ids[index, : len(found)] = found[:width]
    bitmaps = np.packbits(kept, axis=1, bitorder="little")
    return torch.from_numpy(ids), torch.from_numpy(bitmaps), torch.from_numpy(counts)
