"""Where a recipe means something else here than in the SkyRL fork that it was written for."""

from collections.abc import Callable
from dataclasses import dataclass

from skyrl_core.config.schema import Config


@dataclass(frozen=True)
class Difference:
    """One thing that the original stack does "there" and this one "here", and which configs it concerns."""

    topic: str
    there: str
    here: str
    applies: Callable[[Config], object] = lambda _: True


def _runs_harbor_trials(config: Config) -> bool:
    return config.runs_harbor_trials


def _runs_terminus(config: Config) -> bool:
    return config.terminal_bench_config.harbor.runs_terminus


def _lists_errors(config: Config) -> bool:
    harbor = config.terminal_bench_config.harbor
    return bool(harbor.mask_exceptions or harbor.zero_exceptions or harbor.passthrough_exceptions)


def _evaluates(config: Config) -> bool:
    return bool(config.data.val_data)


DIFFERENCES = [
    Difference(
        "Trained tokens",
        there="re-tokenised text",
        here="the sampled ids, with turns that were cut at the length limit",
    ),
    Difference(
        "`token_mean`",
        there="a mean of micro-batch means",
        here="one mean over the mini-batch",
        applies=lambda config: config.trainer.algorithm.loss_reduction == "token_mean",
    ),
    Difference(
        "L in the `norm` reductions",
        there="`max_prompt_length` + `max_generate_length`, so 999999 shrinks the loss",
        here="the context window",
        applies=lambda config: "norm" in config.trainer.algorithm.loss_reduction,
    ),
    Difference(
        "Masked episodes",
        there="zeros in denominators and reward means",
        here="left out, and counted beside each score",
    ),
    Difference(
        "Top-k and top-p",
        there="not modelled by the learner",
        here="modelled",
        applies=lambda config: config.generator.sampling_params.sampling.records_kept_sets,
    ),
    Difference(
        "Sampling keys in `extra_body`", there="merged into the request", here="refused", applies=_runs_harbor_trials
    ),
    Difference("The KL loss", there="no gradient", here="a gradient", applies=lambda config: config.uses_reference),
    Difference(
        "KL and entropy terms in the `norm` reductions",
        there="means",
        here="divided by L, as the policy's loss is",
        applies=lambda config: "norm" in config.trainer.algorithm.loss_reduction,
    ),
    Difference(
        "The teacher",
        there="`trainer.ref.model.path`, while no loss reads the scores of `teacher.model_path`",
        here="`teacher.model_path`, which must have the policy's vocabulary",
        applies=lambda config: config.teacher.place,
    ),
    Difference(
        "`think_token_weight`",
        there="a weight in the loss mask",
        here="a factor on the token's loss, which leaves the reduction's denominator alone",
        applies=lambda config: config.trainer.algorithm.think_token_weight != 1,
    ),
    Difference("Master weights", there="bf16", here="fp32, so the same `lr` can act more strongly"),
    Difference(
        "Stale groups",
        there="trained without a correction, or dropped and not replaced",
        here="corrected by `use_tis`, and bounded at admission",
        applies=lambda config: config.max_staleness,
    ),
    Difference(
        "Epochs",
        there="each drops its remainder and ends with a barrier",
        here="overlapping",
        applies=lambda config: config.trainer.epochs > 1,
    ),
    Difference("Weight sync", there="aborts running requests", here="holds running requests"),
    Difference(
        "Errors, by default",
        there="not classified, so one of them blanks its group",
        here="the model's are trained, with the verifier's reward or 0, and those of infrastructure are masked",
    ),
    Difference(
        "Error lists",
        there="exact names, so outages score 0",
        here="subclasses too, unknown names are refused, and unlisted infrastructure faults are masked",
        applies=_lists_errors,
    ),
    Difference("`zero`", there="in the baseline, with no token trained", here="trained", applies=_lists_errors),
    Difference(
        "Errors in evaluation",
        there="no rule of their own is known",
        here="the model's always count, and those of infrastructure are reported",
        applies=_evaluates,
    ),
    Difference(
        "Evaluation's time limit",
        there="900 s",
        here="that of training, unless `eval_timeout_override_sec` is set",
        applies=lambda config: _runs_harbor_trials(config) and _evaluates(config),
    ),
    Difference(
        "A task in both splits",
        there="no known check",
        here="refused, unless `data.allow_overlap` is set",
        applies=_evaluates,
    ),
    Difference("A run in which no step has signal", there="no known check", here="ends as `failed`"),
    Difference(
        "Retries",
        there="of timeouts and overflows too, holding the trial's slot",
        here="of infrastructure faults, never of timeouts or overflows, with jitter and without a slot",
        applies=lambda config: config.terminal_bench_config.harbor.max_retries,
    ),
    Difference(
        "Broken or unsolvable tasks",
        there="show only in their episodes",
        here="stop the run before it starts, unless `unsound_tasks` says otherwise",
        applies=_runs_harbor_trials,
    ),
    Difference(
        "What the agent leaves for the tests",
        there="stays, its processes too",
        here="its processes end and planted files are undone, unless the task sets `keep_servers` or `keep_paths`",
        applies=_runs_harbor_trials,
    ),
    Difference(
        "A verifier's reward",
        there="any number",
        here="the least one, if it lies outside `reward_range` or its two files disagree",
        applies=_runs_harbor_trials,
    ),
    Difference(
        "`${NAME}` in a task",
        there="any variable of the host",
        here="only those in `host_variables`",
        applies=_runs_harbor_trials,
    ),
    Difference(
        "`auto_snapshot`",
        there="a snapshot for each `environment/`",
        here="a snapshot for each image and size, under other names",
        applies=lambda config: (
            config.terminal_bench_config.harbor.sandbox == "daytona"
            and config.terminal_bench_config.harbor.auto_snapshot
        ),
    ),
    Difference(
        "`max_generate_length`, `max_input_tokens`", there="not enforced on requests", here="enforced by the gateway"
    ),
    Difference(
        "Unset token limits of `model_info`",
        there="32768 in and 8192 out",
        here="they rise with the window",
        applies=_runs_harbor_trials,
    ),
    Difference(
        "When terminus-2 summarises, by default",
        there="at 8000 free tokens",
        here="at a quarter of the window, if that is less",
        applies=_runs_terminus,
    ),
    Difference(
        "`max_episodes`",
        there="leaves out turns that were cut",
        here="counts every turn",
        applies=_runs_terminus,
    ),
    Difference(
        "An engine's data and pipeline ranks",
        there="vLLM's own, on any nodes",
        here="further tensor-parallel ranks, on one node",
        applies=lambda config: config.generator.engine_size > config.generator.inference_engine_tensor_parallel_size,
    ),
    Difference("`enable_chunked_prefill`", there="never read", here="passed to vLLM"),
    Difference(
        "`enable_http_endpoint`",
        there="needed by the agent, and open to all",
        here="an extra, with a key",
        applies=lambda config: config.generator.enable_http_endpoint,
    ),
    Difference(
        "`colocate_all`",
        there="another trainer, which offloads",
        here="the same loop at staleness 0, which offloads only if both models do not fit",
        applies=lambda config: config.trainer.placement.colocate_all,
    ),
    Difference(
        "`trace_upload`",
        there="a public dataset without cut turns; `cleanup` deletes every trial",
        here="private, with cut turns and a `validation` split; `cleanup` deletes what the Hub has confirmed",
        applies=lambda config: config.terminal_bench_config.trace_upload.enabled,
    ),
    Difference(
        "`hf_hub_repo_id`",
        there="uploads when training ends; null means `laion/<job>`",
        here="uploads during training, never over another run's weights; null means no upload",
    ),
    Difference(
        "Registered name without a Hub id",
        there="`<dataset>_<date>`",
        here="`<run_name>_<date>`",
        applies=lambda config: config.trainer.enable_db_registration,
    ),
    Difference("Unknown keys, missing data", there="some only warn", here="errors"),
    Difference(
        "Defaults",
        there="`use_tis=false`, `enforce_eager=true`, `enable_db_registration=true`, `logger=wandb`, "
        "`max_ckpts_to_keep=-1`, `hf_hub_private=false`",
        here="`use_tis=true`, `enforce_eager=false`, `enable_db_registration=false`, `logger=console`, "
        "`max_ckpts_to_keep=2`, `hf_hub_private=true`",
    ),
]
