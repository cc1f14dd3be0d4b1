"""The learner's fast paths, as far as a fake GPU can run them."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from skyrl_core.learner import compiled
from tests.support.fake_cuda.device import current_ledger

COMPILED_GRAPH = "compiled graph"
"""The name under which the ledger counts the calls of compiled graphs among the kernels."""


@contextmanager
def without_inductor():
    """Has `torch.compile` trace and guard its graphs as always, but run them as they are. Triton needs a driver."""
    compile_function = torch.compile

    def counted(graph, example_inputs):
        def run(*inputs):
            current_ledger().phase.kernels[COMPILED_GRAPH] += 1
            return graph(*inputs)

        return make_boxed_func(run)

    def compile_graphs(function, *, options, **others):
        assert options.keys() <= set(torch._inductor.list_options())
        return compile_function(function, backend=aot_autograd(fw_compiler=counted), **others)

    try:
        # The compiler would ask the driver for its streams, behind `torch.cuda`'s back.
        with patch.object(torch, "compile", compile_graphs), patch.object(torch.cuda, "is_available", lambda: False):
            yield
    finally:
        compiled._compile.cache_clear()
        torch.compiler.reset()


def paths_in_use(learner, case):
    """Is a phase that reports what the start-up comparisons have chosen."""
    return {"paths": learner.fast_paths.summary(), "notices": learner.fast_paths.notices}
