"""The checks, warnings and last words that several kinds of job have in common."""

import logging
import os
from collections.abc import Sequence

from skyrl_core.checks.extensions import check_named_code
from skyrl_core.config.base import user_path
from skyrl_core.config.extras import require_extras
from skyrl_core.config.generic import generic_settings
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.jobs.shell import Ending
from skyrl_core.placement.roles import Roles, is_loopback
from skyrl_core.process import stop_phoning_home
from skyrl_core.publishing.publisher import Publisher
from skyrl_core.redaction import keys_file
from skyrl_core.report.page import leave_report
from skyrl_core.report.sweep import leave_sweep_report
from skyrl_core.training.context import RunContext

logger = logging.getLogger(__name__)


def check_before_loading(config: Config) -> None:
    """Makes the checks that come before any task or row is read."""
    stop_phoning_home()
    keys_file()  # if it cannot be read, its secrets could not be removed from transcripts
    require_extras(config)
    check_named_code(config)


def check_servers_are_reachable(roles: Roles) -> None:
    """Raises if the learner could not send its weights to the vLLM servers that somebody else runs."""
    if not os.environ.get("RAY_ADDRESS") and not all(map(is_loopback, roles.server_urls)):
        raise UserError(
            "vLLM servers on other hosts must reach the learner for its weights, and a private Ray stays on loopback. "
            "Start Ray on the learner's node(s), and set RAY_ADDRESS."
        )


def describe_policy(context: RunContext) -> str:
    """Names the model and the device, to begin a job's first line with."""
    return f"{context.config.trainer.policy.model.path} on {context.layout.device}"


def describe_engines(context: RunContext) -> str:
    """Gives the engines' number and dtype."""
    return f"{context.config.generator.num_inference_engines} {context.layout.engine_dtype} engine(s)"


def warn_of_unread_template_variables(context: RunContext) -> None:
    """Warns of each variable that the config gives to a chat template which does not read it."""
    variables = generic_settings(context.config).template_variables
    if unread := [name for name in variables if name not in context.model.chat_template]:
        logger.warning("No effect (the chat template does not read it): %s", ", ".join(unread))


def report_and_publish(context: RunContext, publisher: Publisher, ending: Ending, stop_signals: Sequence[int]) -> None:
    """Shows a run's result, writes its report, and publishes what the config asks for."""
    folder = context.folder
    context.progress.conclude(ending.status, ending.reason, folder.path)
    if not folder.is_taken_over:
        leave_report(folder.path)
        if sweep := context.config.trainer.sweep:
            leave_sweep_report(user_path(context.config.experiments_dir), sweep)
        publisher.finish("interrupted" if stop_signals else ending.status)
