"""Does for a run what its job could not: archives, the model, the traces and the registration, as its config asks.

usage: skyrl-core publish RUN_FOLDER [--final] [KEY=VALUE ...]

  KEY=VALUE  changes the run's config for this call, as in trainer.hf_hub_repo_id=org/name
  --final    the run will not be resumed, so traces and a large export need not wait for its end

It needs no GPU, may run beside the job, and changes nothing when it is repeated.

Exit status: 0 done, 1 a part failed, 2 a mistake in the command or the set-up, 130 interrupted."""

import logging
import sys
from collections.abc import Sequence

from entrypoints._command import as_program
from skyrl_core.errors import UserError
from skyrl_core.process import stop_phoning_home

_NOTHING_ASKED = (
    "This run's config asks for no publishing. Add trainer.hf_hub_repo_id=ORG/NAME for the model, or "
    "terminal_bench_config.trace_upload.enabled=true terminal_bench_config.trace_upload.repo_org=ORG for the traces."
)


def _publish(arguments: Sequence[str]) -> int:
    stop_phoning_home()
    from skyrl_core.publishing.parts import publish, wanted_parts
    from skyrl_core.publishing.run import PublishedRun

    folder, *overrides = [argument for argument in arguments if argument != "--final"] or [""]
    if not folder:
        raise UserError("Name a run's folder, as in: skyrl-core publish experiments/first")
    run = PublishedRun(folder, overrides, gives_up_resuming="--final" in arguments)
    if not (parts := wanted_parts(run.config)):
        raise UserError(_NOTHING_ASKED)
    failures = publish(run, parts)
    return max((2 if isinstance(failure, UserError) else 1 for failure in failures), default=0)


def main(arguments: Sequence[str]) -> int:
    """Publishes the run, and returns the exit status."""
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    logger = logging.getLogger("skyrl_core")
    console = logging.StreamHandler(sys.stdout)
    logger.setLevel(logging.INFO)
    logger.addHandler(console)
    try:
        return _publish(arguments)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(console)


if __name__ == "__main__":
    as_program(main)
