"""What stands in for a GPU's flash kernel and its compiler on a CPU."""

from itertools import pairwise

import torch
from torch.nn.attention.bias import causal_lower_right


def flash_as_documented(
    q, k, v, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, enable_gqa, return_aux=None
):
    """Like torch's kernel, it takes one head size, and passes no gradient back from the logsumexp."""
    assert q.shape[-1] == v.shape[-1] and enable_gqa
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max()) and window_size[1] == 0
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    outputs, logsumexps = [], []
    for queries, keys in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        parts = [tensor[slice(*span)].transpose(0, 1) for tensor, span in ((q, queries), (k, keys), (v, keys))]
        sizes = parts[0].shape[1], parts[1].shape[1]
        visible = causal_lower_right(*sizes)._materialize()
        if window_size[0] >= 0:
            visible = visible.triu(sizes[1] - sizes[0] - window_size[0])
        scores = (scale * parts[0] @ parts[1].mT).masked_fill(~visible, -torch.inf)
        outputs.append((scores.softmax(-1) @ parts[2]).transpose(0, 1))
        logsumexps.append(scores.logsumexp(-1).detach())
    return (torch.cat(outputs), torch.cat(logsumexps, dim=1)) if return_aux else torch.cat(outputs)


def traced_only(function, counts, backend_name="aot_eager"):
    """Compiles with torch's tracer, guards and backward graphs, and counts the graphs `made` and their `runs`."""

    def backend(graph, inputs):
        counts["made"] += 1
        traced = torch._dynamo.lookup_backend(backend_name)(graph, inputs)

        def run(*arguments):
            counts["runs"] += 1
            return traced(*arguments)

        return run

    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)
