"""What `check.level=tasks` looks at, once the tasks and the model have loaded."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from skyrl_core.config.base import user_path
from skyrl_core.config.generic import ARCHIVE_DIR_KEY, TRACE_ORG_KEY, TRIALS_DIR_KEY, generic_settings
from skyrl_core.config.schema import Config
from skyrl_core.config.sources import sources_of
from skyrl_core.config.validation import ENGINE
from skyrl_core.config.window import prompt_limit, with_window
from skyrl_core.errors import Finding, UserError
from skyrl_core.gateway.prompting import PromptBuilder
from skyrl_core.gateway.types import RequestOptions
from skyrl_core.models.chat_template import ChatTemplate, Message, Tool
from skyrl_core.models.source import ModelSource
from skyrl_core.models.tool_syntax import NoToolsError, syntax_of
from skyrl_core.publishing.credentials import has_hub_token, supabase_keys
from skyrl_core.rollout.environment import environment_class
from skyrl_core.trajectory import Reply, Task

_MAX_NAMED = 5
BRANCHING_COST = "so each turn is a sequence of its own, and training takes time with the square of the turns"


@dataclass(frozen=True)
class HistoryProbe:
    """What the chat template does with a conversation of two turns."""

    reasons: bool
    """The template lets the model reason before it replies."""
    extends_first_turn: bool
    """The second prompt begins with the tokens of the first turn, so both are trained as one sequence."""


def find_problems(config: Config, model: ModelSource, tasks: Sequence[Task]) -> list[Finding]:
    """Returns all that would stop a run of these tasks, and warnings of what would slow it."""
    check_tools(config, model, tasks)
    findings = [*_unwritable_paths(config), *_missing_credentials(config)]
    for source in sources_of(config):
        for finding in _problems_of_one_source(source.config, model, source.own_tasks(tasks)):
            findings.append(replace(finding, problem=source.about(finding.problem)))
    return findings


def _problems_of_one_source(config: Config, model: ModelSource, tasks: Sequence[Task]) -> list[Finding]:
    environment = environment_class(config)
    template = model.template()
    tools = environment.tools_of(config, tasks)
    findings = []
    # A chat with tools never depends on how the template writes earlier replies.
    if not any(tools) and not probe_history(config, template).extends_first_turn:
        remedy = "To keep them as they were sampled, set generator.keep_earlier_reasoning=true."
        findings.append(Finding(f"The chat template rewrites earlier replies, {BRANCHING_COST}", remedy, fatal=False))
    findings += environment.preflight_findings(config, model, tasks)
    prompts = environment.first_prompts(config, tasks)
    if prompts is not None:
        lengths = [_prompt_length(config, template, *pair) for pair in zip(prompts, tools, strict=True)]
        findings += _overlong_prompts(config, model, tasks, lengths)
    return findings


def check_tools(config: Config, model: ModelSource, tasks: Sequence[Task]) -> None:
    """Raises a `UserError` if the tasks have tools that the model cannot call.

    Every run makes this check: otherwise it would train a model that is never told of its tools.
    """
    for source in sources_of(config):
        _check_tools_of_one_source(source.config, model, source.own_tasks(tasks))


def _check_tools_of_one_source(config: Config, model: ModelSource, tasks: Sequence[Task]) -> None:
    if any(environment_class(config).tools_of(config, tasks)):
        try:
            syntax_of(model.template())
        except NoToolsError as error:
            raise UserError(
                f"{config.trainer.policy.model.path} cannot call the tools of {config.environment_class}. {error}. "
                f"Choose another model, or set {ENGINE}.custom_chat_template_chat_completion_path."
            ) from None


def probe_history(config: Config, template: ChatTemplate) -> HistoryProbe:
    """Asks the gateway's own record whether a second turn would go on from the first."""
    options = RequestOptions(template_variables=generic_settings(config).template_variables)
    prompts = PromptBuilder(template, prompt_limit=sys.maxsize)
    chat: list[Message] = [{"role": "user", "content": "List the files."}]
    first = prompts.chat(chat, options)
    prompt = template.decode(first.prompt_ids)

    tags = template.reasoning_tags
    reasons = tags.open in template.source and not tags.is_closed_by(prompt)
    text = "ls"
    if reasons:
        opening = "" if tags.opened_by(prompt) else tags.open + tags.padding
        text = f"{opening}Use ls.{tags.padding}{tags.close}{tags.gap}{text}"
    ids = template.encode(text + template.ends.last, after=first.prompt_ids[-1])
    reply = Reply(ids, logprobs=[0.0] * len(ids), versions=[0] * len(ids), kept=None, finish_reason="stop")

    chat += [first.record_reply(reply).choice.message, {"role": "user", "content": "Go on."}]
    first_turn = first.prompt_ids + ids
    second_prompt = prompts.chat(chat, options).prompt_ids
    return HistoryProbe(reasons=reasons, extends_first_turn=second_prompt[: len(first_turn)] == first_turn)


def _unwritable_paths(config: Config) -> Iterator[Finding]:
    settings = generic_settings(config)
    archiving = settings.archiving
    folders = {
        "experiments_dir": config.experiments_dir,
        "trainer.ckpt_path": config.trainer.ckpt_path,
        "trainer.export_path": config.trainer.export_path,
        TRIALS_DIR_KEY: settings.trials_dir,
        ARCHIVE_DIR_KEY: archiving.archive_dir if archiving.enabled else None,
    }
    for key, folder in folders.items():
        if not folder:
            continue
        path = user_path(folder)
        try:  # permissions say nothing of quotas and read-only mounts
            existing = next(each for each in (path, *path.parents) if each.exists())
            with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
                file.write(b"x")
        except OSError as error:
            yield Finding(
                f"{key}={path} cannot be written: {error.strerror}", "Choose a folder that every node can write."
            )


def _missing_credentials(config: Config) -> Iterator[Finding]:
    trainer = config.trainer
    upload = generic_settings(config).trace_upload
    later = "Or leave that setting out, and give it to `skyrl-core publish` after the run."
    uploads = {
        "trainer.hf_hub_repo_id": trainer.hf_hub_repo_id,
        TRACE_ORG_KEY: upload.enabled and upload.repo_org,
    }
    keys = [key for key, value in uploads.items() if value]
    if keys and not has_hub_token():
        yield Finding(
            f"There is no Hugging Face token for {' and '.join(keys)}",
            f"Set HF_TOKEN, or run `hf auth login`. {later}",
        )
    if trainer.enable_db_registration:
        try:
            supabase_keys()
        except UserError as error:
            yield Finding(
                f"There are no Supabase keys for trainer.enable_db_registration: {error}",
                f"KEYS names a file of NAME=value lines; the environment may hold them instead. {later}",
            )


def _prompt_length(config: Config, template: ChatTemplate, chat: list[dict[str, str]], tools: Sequence[Tool]) -> int:
    variables = generic_settings(config).template_variables
    text = template.render_with_tools(chat, tools, variables) if tools else template.render(chat, variables)
    return len(template.encode(text))


def _overlong_prompts(
    config: Config, model: ModelSource, tasks: Sequence[Task], lengths: Sequence[int]
) -> Iterator[Finding]:
    limit = min(prompt_limit(with_window(config, model.context_window)), model.context_window - 1)
    if long := [f"{task.id} ({length})" for task, length in zip(tasks, lengths, strict=True) if length > limit]:
        yield Finding(
            f"The first prompt of {len(long)} task(s) has more than {limit} tokens: {', '.join(long[:_MAX_NAMED])}",
            f"Shorten or remove them, or raise {ENGINE}.max_model_len and model_info.max_input_tokens.",
        )
