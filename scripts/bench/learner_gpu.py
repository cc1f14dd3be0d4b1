"""Proves the learner on one GPU: equality with plain transformers, memory against the prediction, and speed.

usage: python -m scripts.bench.learner_gpu [--shape 8B --layers 8] [--only PATTERN]
It needs only torch, transformers, peft and pytest, and no network, since all weights are random. It ends within eight
minutes, and with status 1 if any part has failed.
"""

import argparse
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

_BEGAN = time.monotonic()  # before the imports, which take a while
_MAX_SECONDS = 460
_KERNEL = {"attention_kernel": "auto"}
_COMPILED = {"compile_layers": True}
_SELECTIVE = {"selective_checkpointing": True}
_ALL = _KERNEL | _COMPILED | _SELECTIVE


def _parts(bench: Any) -> list[Any]:
    """Returns the parts, with the most telling first. A limit allows for a new worker and a cold compiler."""
    from scripts.bench.learner_gpu_parts import ALL_FAMILIES, family_equality, shape_equality, speed
    from scripts.bench.parts import Part

    timed = partial(speed, bench)
    of_shape = partial(shape_equality, bench)
    of_family = partial(family_equality, bench)
    return [
        Part("speed, plain", partial(timed, {}), 90),
        *(Part(f"equality, {form}", partial(of_shape, {"form": form}), 60) for form in ("tree", "packed", "padded")),
        *(Part(f"equality, {name}", partial(of_family, name, _SELECTIVE), 60) for name in ALL_FAMILIES),
        Part("speed, selective", partial(timed, _SELECTIVE), 60),
        Part("speed, all paths", partial(timed, _ALL, has_bar=True), 240),
        Part("equality, all paths", partial(of_shape, _ALL), 120),
        Part("speed, all paths but selective", partial(timed, _KERNEL | _COMPILED), 120),
        Part("speed, compiled", partial(timed, _COMPILED), 120),
        Part("speed, flash4", partial(timed, {"attention_kernel": "flash4"}), 120),
        Part("speed, flash3", partial(timed, {"attention_kernel": "flash3"}), 60),
        Part("speed, all paths, shared prompt", partial(timed, _ALL, shares_prompt=True), 120, is_optional=True),
        *(
            Part(f"equality, {name}, all paths", partial(of_family, name, _ALL), 180, is_optional=True)
            for name in reversed(ALL_FAMILIES)
        ),
    ]


def main(arguments: Sequence[str], began: float) -> int:
    """Runs the parts that the arguments select, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=["0.6B", "8B", "toy"], default="0.6B", help="of the Qwen3 that is timed")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--tokens", type=int, default=16384, help="in a micro-batch")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", default="", type=re.compile, help="runs the parts whose names match this pattern")
    parser.add_argument("--seconds", type=float, default=_MAX_SECONDS, help="the time for all parts")
    options = parser.parse_args(arguments)

    from scripts.bench.learner_gpu_parts import Bench, prepare
    from scripts.bench.parts import Part, run_parts

    start_method = "spawn" if options.device == "cuda" else "forkserver"  # CUDA does not survive a fork
    run = partial(run_parts, deadline=began + options.seconds, start_method=start_method)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.device, options.shape, options.layers, options.tokens)
        parts = [part for part in _parts(bench) if options.only.search(part.name)]
        if not parts:
            parser.error(f"no part's name matches {options.only.pattern}")
        failed = run([Part("device", partial(prepare, bench), 120)]) or run(parts)
    print(f"Failed: {'; '.join(failed)}" if failed else "No part has failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], _BEGAN))
