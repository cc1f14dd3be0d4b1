"""Saving and resuming, with the real driver, and ranks that write one small file."""

import asyncio
import errno
import json
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from skyrl_core.config.base import is_under, leaves
from skyrl_core.errors import RunError, UserError
from skyrl_core.files import checksum
from skyrl_core.models.source import ModelSource
from skyrl_core.storage import checkpoints
from skyrl_core.storage.checkpoints import read_checkpoint
from skyrl_core.storage.run_folder import RunFolder
from skyrl_core.training import saving
from skyrl_core.training.checkpoint_needs import checkpoint_needs
from skyrl_core.training.resume import find_start, is_finished
from skyrl_core.training.rollouts import Rollouts
from skyrl_core.training.saving import Saver
from skyrl_core.trajectory import EpisodeSummary, GroupSummary, Task
from tests.support.configs import quick_config
from tests.support.jobs import read_lines

HARBOR = "terminal_bench_config.harbor"
TASKS = [Task(f"task-{number}", "") for number in range(40)]


class StandIns:
    """For the dispatcher and the learner."""

    ranks, disk_is_full, is_slow = (0,), False, False

    def __init__(self):
        self.errors = {}

    async def play(self, request):
        request.spool_file.write_text(request.task.id)
        episode = EpisodeSummary(1.0, "passthrough", self.errors.get(request.name), 9, 3)
        return GroupSummary([episode], 0, str(request.spool_file))

    async def save(self, folder):
        folder.mkdir()
        (folder / "__0_0.distcp").write_text("weights")
        if not self.disk_is_full and not self.is_slow:
            (folder / "rank_0.json").write_text(json.dumps({"__0_0.distcp": checksum(b"weights")}))

    async def watch(self):
        if self.disk_is_full:
            raise RunError("No space left on device")
        await asyncio.Event().wait()


@pytest.fixture
def job(tmp_path):
    """Opens the run `run`, as a new job would once the one before has died."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("base")
    folders = []

    def start(*overrides, tasks=TASKS, model="model", template="", only_folder=False):
        for lock in [lock for folder in folders for lock in folder._locks.values()]:
            lock.close()
        basics = ["trainer.run_name=run", "trainer.train_batch_size=2", "trainer.max_ckpts_to_keep=2"]
        config = quick_config([f"experiments_dir={tmp_path}", *basics, *overrides])
        folders.append(folder := RunFolder(config, resumes=config.trainer.resume_mode != "none"))
        if only_folder:
            return folder
        found = find_start(config, folder, ModelSource(str(tmp_path / model), 1, 1, 1, [], template), tasks)
        folder.create(found.checkpoint)
        rollouts = Rollouts(config, stand_ins := StandIns(), folder, tasks)
        if found.checkpoint:
            rollouts.restore(found.checkpoint, found.keeps_groups)
        saver = Saver(config, stand_ins, folder, rollouts.position, found)
        return SimpleNamespace(folder=folder, rollouts=rollouts, saver=saver, stand_ins=stand_ins, config=config)

    return start


async def train(run, until, saves=()):
    dispatching = asyncio.create_task(run.rollouts.run())
    try:
        for step in range(run.rollouts.ledger.steps_taken + 1, until + 1):
            await asyncio.sleep(0.01)  # lets every admitted group finish
            batch = await run.rollouts.next_batch()
            for ticket, group in zip(batch.tickets, batch.groups, strict=True):
                assert Path(group.path).read_text() == TASKS[ticket.task].id
                run.rollouts.record_outcome(ticket, step=step)
            run.folder.record_step(step, {"x": step})
            run.rollouts.serve_version(step)
            if step in saves:
                await run.saver.save(step)
                await run.saver.wait()
    finally:
        dispatching.cancel()
    return run.folder


def step_of(run):
    return run.rollouts.ledger.steps_taken


async def test_a_resume_holds_each_step_and_group_once(job):
    whole = await train(job("trainer.run_name=whole"), 7)
    folder = await train(job(), 5, saves=[1, 2, 3])
    assert folder.checkpoints.steps() == [2, 3]
    with (folder.path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "unfin')
    (folder.checkpoints.root / ".partial-torn").mkdir()
    resumed = job()
    assert (step_of(resumed), resumed.rollouts.ledger.buffered) == (3, 2)
    await train(resumed, 7)
    for name in ("metrics.jsonl", "groups.jsonl"):
        assert read_lines(folder.path / name) == read_lines(whole.path / name)
    assert (folder.logs / "start-1-cut-metrics.jsonl").read_text().count("step") == 3
    assert not list(folder.checkpoints.root.glob(".partial*"))


async def test_a_second_save_of_one_step_adds_the_groups_that_have_finished_since(job):
    run = job()
    await train(run, 1, saves=[1])
    await train(run, 1)
    dispatching = asyncio.create_task(run.rollouts.run())
    while run.rollouts.ledger.buffered < 4:
        await asyncio.sleep(0)
    dispatching.cancel()
    assert len(read_checkpoint(run.folder.checkpoints.folder(1)).state.open_groups) == 2
    await run.saver.save(1)
    await run.saver.wait()
    assert job().rollouts.ledger.buffered == 4


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[content.find(b'"admitted"') + 11 if path.name == "state.json" else 0] ^= 1
    path.unlink()  # it may be a link that another checkpoint shares
    path.write_bytes(content)


@pytest.mark.parametrize("file", ["state.json", "learner/*.distcp", "groups/*"])
@pytest.mark.parametrize(
    "damage", [flip_a_byte, os.unlink, lambda path: os.truncate(path, 3)], ids=["flip", "gone", "torn"]
)
async def test_a_damaged_checkpoint_is_skipped_and_with_none_left_the_run_stops(job, caplog, file, damage):
    store = (await train(job(), 4, saves=[2, 4])).checkpoints
    damage(next(store.folder(4).glob(file)))
    assert step_of(job()) == 2 and "Skipping the checkpoint" in caplog.text
    assert store.steps() == [2] and list(store.root.glob("set_aside_*_step_4"))
    damage(next(store.folder(2).glob(file)))
    with pytest.raises(UserError, match="will not start over"):
        job()
    assert len(read_lines(store.root.parent / "metrics.jsonl")) == 2


async def test_what_is_refused(job, tmp_path):
    folder = await train(job(), 2, saves=[2])
    with pytest.raises(UserError, match=rf"Another job is using .*process {os.getpid()}"):
        RunFolder(quick_config([f"experiments_dir={tmp_path}", "trainer.run_name=run"]), resumes=True)
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    assert step_of(job(model="moved")) == 2
    (tmp_path / "moved/model.safetensors").write_text("else")
    for overrides, options, cause in [
        ([], {"model": "moved"}, "another model"),
        ([], {"tasks": TASKS[1:]}, "other training tasks"),
        (["trainer.seed=1"], {}, "another trainer.seed"),
        (["trainer.policy.model.lora.rank=4"], {}, "lora.rank: 0 -> 4"),
        (["trainer.algorithm.advantage_estimator=gae"], {}, "does not hold the weights and optimiser state"),
        (["trainer.run_name=other", f"trainer.ckpt_path={folder.checkpoints.root}"], {}, "another run's checkpoints"),
        (["trainer.resume_mode=none"], {}, "already holds a run"),
        ([f"trainer.ckpt_path={tmp_path / 'elsewhere'}"], {}, "will not start over"),
        (["trainer.resume_mode=from_path", f"trainer.resume_path={tmp_path}"], {}, "state.json is missing"),
    ]:
        with pytest.raises(UserError, match=cause):
            job(*overrides, **options)
    state = folder.checkpoints.folder(2) / "state.json"
    state.write_text(state.read_text().replace('"format_version":2', '"format_version":3', 1))
    with pytest.raises(UserError, match="format version 3"):
        job()
    assert len(read_lines(folder.path / "metrics.jsonl")) == 2


async def test_a_run_that_died_before_its_first_checkpoint_starts_again(job):
    folder = await train(job(), 1)
    assert step_of(job()) == 0 and not read_lines(folder.path / "groups.jsonl")


async def test_from_a_path_into_a_new_run_and_back_within_one(job):
    store = (await train(job(), 4, saves=[2, 4])).checkpoints
    from_path = ["trainer.resume_mode=from_path", f"trainer.resume_path={store.folder(2)}"]
    fork = await train(job("trainer.run_name=fork", *from_path), 3, saves=[3])
    assert [row["step"] for row in read_lines(fork.path / "metrics.jsonl")] == [3] and store.steps() == [2, 4]
    with pytest.raises(UserError, match="checkpoints of its own"):
        job("trainer.run_name=fork", *from_path)
    assert step_of(job(*from_path)) == 2 and store.steps() == [2]
    with pytest.raises(UserError, match="fork into another"):
        job("trainer.resume_mode=from_path", f"trainer.resume_path={next(store.root.glob('set_aside*'))}")


async def test_changed_settings_are_shown_and_obeyed(job, caplog):
    folder = await train(job(), 2, saves=[2])
    resampled = job("generator.sampling_params.temperature=0.9")
    assert "Changed: generator.sampling_params.temperature: 0.7 -> 0.9" in caplog.text
    assert (resampled.rollouts.ledger.buffered, resampled.rollouts.ledger.running) == (0, 2)
    await train(job("trainer.fully_async.max_staleness_steps=0"), 3)
    waited = [TASKS[group.ticket.task].id for group in folder.checkpoints.latest().state.open_groups]
    assert [(group["task"], group["step"]) for group in read_lines(folder.path / "groups.jsonl")[4:]] == [
        (task, 3) for task in waited
    ]


async def test_a_finished_run_goes_on_only_if_it_is_lengthened(job):
    (await train(job(), 2, saves=[2])).record_end("completed", 2, "")
    assert is_finished(job("trainer.eval_interval=3", only_folder=True))
    assert not is_finished(job("trainer.max_steps=99", only_folder=True))
    assert not is_finished(job("trainer.policy.model.path=other", only_folder=True))


async def test_a_resumed_job_can_go_back_again(job):
    (await train(job(), 2, saves=[2])).record_end("interrupted", 2, "")
    folder = await train(job(), 3)
    with (folder.path / "metrics.jsonl").open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"\0" * 8)
    folder.reopen()
    folder.create(folder.checkpoints.latest())
    assert (folder.earlier_starts, max(folder.rows), len(read_lines(folder.path / "groups.jsonl"))) == (2, 2, 4)


@pytest.mark.parametrize("finish", [True, False])
async def test_a_failure_elsewhere_lets_the_save_finish_and_giving_up_leaves_nothing(job, finish):
    run = job()
    await train(run, 1)
    run.stand_ins.is_slow = True
    await run.saver.save(1)
    closing = asyncio.create_task(run.saver.close(finish=finish))
    await asyncio.sleep(0)
    if finish:
        (next(run.folder.checkpoints.root.glob(".partial*")) / "learner/rank_0.json").write_text("{}")
    await closing
    assert run.folder.checkpoints.steps() == [1] * finish
    assert not list(run.folder.checkpoints.root.glob(".partial*"))


async def test_a_full_disk_stops_the_run_with_the_last_checkpoint_whole(job):
    run = job("trainer.max_ckpts_to_keep=1")
    store = (await train(run, 1, saves=[1])).checkpoints
    run.stand_ins.disk_is_full = True
    with pytest.raises(RunError, match="No space left"):
        await train(run, 2, saves=[2])
    assert store.steps() == [1] and not list(store.root.glob(".partial*"))
    assert store.latest().state.step == 1


@pytest.mark.parametrize(
    ("change", "replayed"),
    [
        ("rewards.verifier_weight=2", 2),
        ("rewards.overlong.buffer_tokens=4", 2),
        ("generator.n_samples_per_prompt=7", 2),
        ("terminal_bench_config.harbor.enable_reward_shaping=true", 2),
        ("terminal_bench_config.harbor.max_episodes=3", 2),
        ("terminal_bench_config.harbor.agent_kwargs={suppress_max_turns_warning:true}", 2),
        ("trainer.algorithm.dynamic_filtering={enabled:true,high:2}", 2),
        ("terminal_bench_config.harbor.zero_exceptions=[OtherError]", 1),
        ("trainer.policy.optimizer_config.lr=0.5", 0),
        ("generator.num_rollout_workers=7", 0),
    ],
)
async def test_a_waiting_group_is_played_again_if_the_change_affects_it(job, change, replayed):
    run = job()
    run.stand_ins.errors = {"train5": "OtherError"}
    await train(run, 2, saves=[2])
    ledger = job(change).rollouts.ledger
    assert (ledger.running, ledger.buffered) == (replayed, 2 - replayed)


def test_the_settings_that_count_as_harmless_exist():
    from skyrl_core.training import changes

    keys = leaves(quick_config([]))
    listed = [*changes._LEAVE_TRAINING_ALONE, *changes._ACT_ON_BATCHES, *changes._ACT_ON_ERRORS]
    assert [prefix for prefix in listed if not any(is_under(key, prefix) for key in keys)] == []


@pytest.mark.parametrize("edited", ["graders/exact.py", "graders/numbers.py", "grading_tools.py", "unrelated.py"])
async def test_an_edit_of_the_reward_code_plays_the_waiting_groups_again(job, tmp_path, monkeypatch, edited):
    (tmp_path / "graders").mkdir()
    (tmp_path / "graders/exact.py").write_text("def score(episode):\n    from . import numbers\n")
    (tmp_path / "graders/numbers.py").write_text("import json, numpy, not_installed\nfrom grading_tools import parse\n")
    (tmp_path / "grading_tools.py").write_text("import graders.exact\nparse = int\n")
    monkeypatch.syspath_prepend(tmp_path)
    await train(job(reward := "rewards.function.path=graders.exact:score"), 2, saves=[2])
    with (tmp_path / edited).open("a") as file:
        file.write("BONUS = 100\n")
    assert job(reward).rollouts.ledger.buffered == (2 if edited == "unrelated.py" else 0)


async def test_another_chat_template_plays_the_waiting_groups_again(job):
    await train(job(), 2, saves=[2])
    assert job(template="{{ messages }}").rollouts.ledger.buffered == 0


@pytest.mark.parametrize("claims", ["as written", "empty, as in release 0.1.0"])
@pytest.mark.parametrize("key", ["ckpt_path", "export_path"])
async def test_a_copied_folder_cannot_take_over_and_a_moved_one_goes_on(job, tmp_path, key, claims):
    outside = f"trainer.{key}={tmp_path / 'outside'}"
    await train(job(outside), 2, saves=[2])
    for marker in (tmp_path / "outside").glob(".run-*") if claims != "as written" else []:
        marker.write_text("")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    with pytest.raises(UserError, match=r"holds another run's \w+: .*copy is a copy of .*run\."):
        job(outside, "trainer.run_name=copy")
    (tmp_path / "run").rename(tmp_path / "moved")
    assert step_of(job(outside, "trainer.run_name=moved")) == 2
    with pytest.raises(UserError, match=r"is a copy of .*moved\."):
        job(outside, "trainer.run_name=copy")


async def test_two_runs_cannot_export_to_one_folder(job, tmp_path):
    shared = f"trainer.export_path={tmp_path / 'shared'}"
    first = job(shared)
    second = first.config.model_copy(deep=True)
    second.trainer.run_name = "second"
    with pytest.raises(UserError, match=r"Another job is using .*shared"):
        RunFolder(second).create()
    await train(first, 2, saves=[2])
    job(shared, "trainer.run_name=second").folder.export_folder(2).mkdir(parents=True)
    with pytest.raises(UserError, match="holds another run's exports"):
        job(shared)


async def test_exports_of_undone_steps_are_set_aside(job):
    folder = await train(job(), 3, saves=[2])
    for step in (2, 3):
        folder.export_folder(step).mkdir(parents=True)
    job()
    assert folder.export_folder(2).exists() and not folder.export_folder(3).exists()
    assert len(list(folder.path.glob("exports/set_aside_*_step_3/policy"))) == 1


@pytest.mark.parametrize(("change", "kept"), [("trainer.epochs=2", 2), (f"{HARBOR}.zero_exceptions=[OtherError]", 0)])
async def test_failures_of_tasks_are_forgotten_when_errors_are_treated_otherwise(job, change, kept):
    run = job()
    run.rollouts.task_health.failures["absent"] = 2
    await train(run, 2, saves=[2])
    assert job(change).rollouts.task_health.failures["absent"] == kept


async def test_a_copy_with_its_own_checkpoints_goes_on_and_leaves_the_original_alone(job, tmp_path):
    store = (await train(job(), 2, saves=[2])).checkpoints
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert (await train(job("trainer.run_name=copy"), 4, saves=[3, 4])).checkpoints.steps() == [3, 4]
    with pytest.raises(UserError, match="another run's checkpoints"):
        job("trainer.run_name=copy", f"trainer.ckpt_path={store.root}")
    assert step_of(job()) == 2


async def test_a_backup_of_the_folder_cannot_resume_from_steps_that_it_never_saw(job, tmp_path):
    run = job(outside := f"trainer.ckpt_path={tmp_path / 'outside'}")
    await train(run, 1, saves=[1])
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    await train(job(outside), 3, saves=[3])
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "backup").rename(tmp_path / "run")
    with pytest.raises(UserError, match=r"follows 6 lines of groups\.jsonl, and .* has 2"):
        job(outside)


@pytest.mark.parametrize("file", ["state.json", "__0_0.distcp"])
async def test_an_io_error_costs_no_checkpoint(job, monkeypatch, file):
    store = (await train(job(), 4, saves=[2, 4])).checkpoints
    failures, real_open = [], Path.open

    def failing_open(path, *arguments, **options):
        if failures and path.name == file and path.is_relative_to(store.folder(4)):
            raise OSError(failures.pop(), "Input/output error")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", failing_open)
    monkeypatch.setattr(checkpoints, "_RETRY_WAITS_SEC", (0, 0), raising=False)
    failures += [errno.EIO, errno.ESTALE]
    assert step_of(job()) == 4
    failures += [errno.EIO] * 99
    with pytest.raises(UserError, match=rf"{file} cannot be read \(Input/output error\)"):
        job()
    assert store.steps() == [2, 4]


async def test_training_goes_on_while_the_waiting_groups_are_checksummed(job, monkeypatch):
    run, trained_on = job(), threading.Event()

    def held_checksum(path):
        assert trained_on.wait(10), "the loop waited for a checksum"
        return checksum(path)

    monkeypatch.setattr(saving, "checksum", held_checksum)
    await train(run, 2)
    await run.saver.save(2)
    batch = await run.rollouts.next_batch()
    for ticket in batch.tickets:
        run.rollouts.record_outcome(ticket, step=3)
    trained_on.set()
    await run.saver.wait()
    assert not list(run.folder.spool.iterdir())
    assert job().rollouts.ledger.buffered == 2


@pytest.mark.parametrize(("keep", "entropy", "kept"), [(2, 0.9, [6, 7]), (2, 0.05, [4, 7]), (1, 0.05, [7])])
async def test_a_checkpoint_from_before_a_collapse_is_among_those_kept(job, keep, entropy, kept):
    run = job(f"trainer.max_ckpts_to_keep={keep}")
    for step in range(1, 8):
        run.folder.record_step(step, {"policy/entropy": 1.0 if step <= 4 else entropy, "policy/trained_tokens": 9})
        await run.saver.save(step)
        await run.saver.wait()
    assert run.folder.checkpoints.steps() == kept


def test_the_estimate_for_an_8b_model():
    config, model = quick_config(["+recipe=terminal_bench_56gpu"]), ModelSource("", 8_190_000_000, 1, 1, [], "")
    description = checkpoint_needs(config, model, tasks=64)[0]
    assert "98.3 GB each, 294.8 GB of disk for 2 and the next, and 98.3 GB of" in description
    assert "waiting groups add up to 12.3 GB" in checkpoint_needs(config, replace(model, context_window=2**15), 64)[0]
    assert "GB free" in checkpoint_needs(config, replace(model, parameters=10**15), 64)[1]
    assert checkpoint_needs(config, replace(model, parameters=1), 64)[1] is None


def test_the_estimate_counts_the_exports_that_are_still_to_come(monkeypatch):
    config = quick_config(["+recipe=terminal_bench_8gpu"])
    model = ModelSource("", 8_190_000_000, 1, 1, [], "")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=600e9))
    whole_run = checkpoint_needs(config, model, tasks=10_000)
    assert "Exports: 32.8 GB each, 524.2 GB of disk for 16" in whole_run.description
    assert "need 819.0 GB" in whole_run.shortage
    resumed = checkpoint_needs(config, model, tasks=10_000, step=70)
    assert "65.5 GB of disk for 2" in resumed.description and resumed.shortage is None
