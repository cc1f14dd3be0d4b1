"""Runs many cases in one process with a fake GPU, so that they share its imports and its caches of shapes."""

import pickle
import tempfile
import traceback
from pathlib import Path

import torch

from tests.support.fake_cuda.learner import Case, trace
from tests.support.fake_cuda.rules import CudaFault
from tests.support.ranks import start_ranks


class CaseFailedError(Exception):
    """A case has raised. The message is its traceback."""


class Results(dict):
    """Each case's result by its name. Looking up one that failed raises `CaseFailedError`."""

    def __getitem__(self, name):
        result = super().__getitem__(name)
        if isinstance(result, CaseFailedError):
            raise result
        return result


def trace_all(cases):
    """Runs each `Case` of a dict for its `Trace`. An entry may also be a function that enters `fake_gpu` itself."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "results"
        start_ranks(_run_all, 1, cases, output)
        return Results(pickle.loads(output.read_bytes()))


def _run_all(rank, cases, output):
    torch.set_num_threads(1)
    results = {}
    for name, case in cases.items():
        try:
            results[name] = trace(case) if isinstance(case, Case) else case()
        except (Exception, CudaFault):
            results[name] = CaseFailedError(traceback.format_exc())
    output.write_bytes(pickle.dumps(results))
