"""Trains a language-model agent by fully asynchronous reinforcement learning.

usage: python -m entrypoints.main [--cfg] [OVERRIDE ...]

With no recipe, it runs the quickstart. It starts a private local Ray, or joins the one at RAY_ADDRESS.

  KEY=VALUE                              a setting, such as trainer.seed=1 or data.train_data=[tasks]
  +recipe=NAME                           a recipe from configs/recipe
  +terminal_bench_config=terminal_bench  start from the production defaults, and not from the quickstart
  --cfg                                  print the composed config, and stop

Exit status: 0 completed, 1 failed, 2 a mistake in the config or the set-up, 130 interrupted.
"""

import signal
import sys
from collections.abc import Sequence

from skyrl_core.errors import UserError

_EXIT_STATUS = {"completed": 0, "failed": 1, "interrupted": 130}


def main(arguments: Sequence[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    try:
        import yaml

        from skyrl_core.config.load import load_config

        config = load_config([argument for argument in arguments if argument != "--cfg"])
        if "--cfg" in arguments:
            print(yaml.safe_dump(config.model_dump(), sort_keys=False, allow_unicode=True), end="")
            return 0
        from skyrl_core.training.job import run_job

        return _EXIT_STATUS[run_job(config)]
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _EXIT_STATUS["interrupted"]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until the run installs its own handlers
    sys.exit(main(sys.argv[1:]))
