"""Says what a config would do, and exits 0 if a run could start with it.

usage: skyrl-core check [check.level=config|tasks|full] [--cfg] [OVERRIDE ...]

  check.level=config                     the default: needs no model, data, network or GPU
  check.level=tasks                      also load every task and the model; try a sync, verifiers, prompts and paths
  check.level=full                       also start the actors, sync, play an episode and take the largest step
  check.gpu_memory_gb=80                 refuse what would not fit on such GPUs; may fetch the model's config.json
  check.cluster=PROFILE                  take the sizes of memory from a cluster profile"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from entrypoints._command import as_program, run_command
from skyrl_core.errors import UserError

if TYPE_CHECKING:
    from skyrl_core.config.schema import Config
    from skyrl_core.models.source import ModelSource


def _check(config: "Config") -> str:
    from skyrl_core.checks.certain_failures import certain_failures
    from skyrl_core.checks.config_report import config_report, missing_keys
    from skyrl_core.config.extras import missing_extras

    if failures := certain_failures(config):
        raise UserError("\n".join(failures))
    print(config_report(config), flush=True)
    if config.check.level == "config":
        _check_memory(config)
    else:
        _check_tasks(config)
    if config.check.level == "full":
        from skyrl_core.jobs.shell import run_in_shell
        from skyrl_core.jobs.smoke_test import SmokeTestJob

        if (status := run_in_shell(SmokeTestJob(config))) != "completed":
            return status
    print(f"The {config.check.level} check passed.")
    if missing := list(missing_keys(config)):
        print(f"A run also needs {' and '.join(missing)}.")
    for line in missing_extras(config):  # only a notice, since the config may be meant for another machine
        print(line)
    return "completed"


def _check_memory(config: "Config", model: "ModelSource | None" = None) -> None:
    from skyrl_core.checks.memory_report import memory_report, stated_hardware
    from skyrl_core.cluster.memory import profile_report
    from skyrl_core.cluster.profile import load_profile
    from skyrl_core.placement.layout import is_meant_for_one_gpu
    from skyrl_core.placement.roles import training_roles

    roles = training_roles(config)
    shares_gpus = roles.colocated or is_meant_for_one_gpu(config, roles)
    if config.check.cluster:
        report = profile_report(config, roles, load_profile(config.check.cluster), model, shares_gpus=shares_gpus)
    else:
        report = memory_report(config, roles, stated_hardware(config, shares_gpus=shares_gpus), model)
    if report:
        print(report, flush=True)


def _check_tasks(config: "Config") -> None:
    from skyrl_core.checks.preflight import find_problems
    from skyrl_core.checks.rehearsal import find_engine_problems
    from skyrl_core.jobs.run import load_inputs
    from skyrl_core.tracking.progress import Progress
    from skyrl_core.training.checkpoint_needs import checkpoint_needs

    with Progress(config.trainer.log_level):  # images may have to be built
        inputs = load_inputs(config)
    model = inputs.model
    print(inputs.describe())
    print(f"Model: {model.parameters:,} parameters, a window of {model.context_window} tokens")
    print(*filter(None, checkpoint_needs(config, model, len(inputs.train))), sep="\n", flush=True)
    if config.check.level == "tasks":  # the full check asks the GPUs themselves
        _check_memory(config, model)
    findings = find_problems(config, model, inputs.played_tasks)
    if config.check.level == "tasks" and not config.sft.enabled:  # the full check loads and syncs for real
        findings += find_engine_problems(config, model)
    for finding in findings:
        print(f"{'Problem' if finding.fatal else 'Warning'}: {finding.problem}\n  {finding.remedy}", flush=True)
    if problems := sum(finding.fatal for finding in findings):
        raise UserError(f"The tasks check found {problems} problem(s)")


def main(arguments: Sequence[str]) -> int:
    """Runs the check, and returns the exit status."""
    return run_command(__doc__, arguments, _check, program="entrypoints.check")


if __name__ == "__main__":
    as_program(main)
