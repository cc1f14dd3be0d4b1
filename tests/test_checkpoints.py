"""Saving and resuming, with the real driver, and ranks that write one small file."""

import asyncio
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from skyrl_core.config.load import load_config
from skyrl_core.errors import RunError, UserError
from skyrl_core.files import checksum
from skyrl_core.tracking.checkpoints import read_checkpoint
from skyrl_core.tracking.run_folder import RunFolder
from skyrl_core.training.model_source import ModelSource
from skyrl_core.training.resume import checkpoint_needs, find_start, is_finished
from skyrl_core.training.rollouts import Rollouts
from skyrl_core.training.saving import Saver
from skyrl_core.trajectory import EpisodeSummary, GroupSummary, Task
from tests.support.jobs import read_lines

TASKS = [Task(f"task-{number}", "") for number in range(40)]


class StandIns:
    """For the dispatcher and the fleet."""

    ranks, disk_is_full, is_slow = (0,), False, False

    async def play(self, request):
        request.spool_file.write_text(request.task.id)
        return GroupSummary([EpisodeSummary(1.0, "passthrough", None, 9, 3)], 0, str(request.spool_file))

    async def call_all(self, ranks, method, folder):
        folder.mkdir()
        (folder / "__0_0.distcp").write_text("weights")
        if not self.disk_is_full and not self.is_slow:
            (folder / "rank_0.json").write_text(json.dumps({"__0_0.distcp": checksum(b"weights")}))

    async def watch_ranks(self):
        if self.disk_is_full:
            raise RunError("No space left on device")
        await asyncio.Event().wait()


@pytest.fixture
def job(tmp_path):
    """Opens the run `run`, as a new job would once the one before has died."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_text("base")
    folders = []

    def start(*overrides, tasks=TASKS, model="model", only_folder=False):
        for lock in [lock for folder in folders for lock in folder._locks.values()]:
            lock.close()
        basics = ["trainer.run_name=run", "trainer.train_batch_size=2", "trainer.max_ckpts_to_keep=2"]
        config = load_config([f"experiments_dir={tmp_path}", *basics, *overrides])
        folders.append(folder := RunFolder(config, resumes=config.trainer.resume_mode != "none"))
        if only_folder:
            return folder
        found = find_start(config, folder, ModelSource(str(tmp_path / model), 1, 1, 1, [], ""), tasks)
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
                run.rollouts.settle(ticket, step=step)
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
        RunFolder(load_config([f"experiments_dir={tmp_path}", "trainer.run_name=run"]), resumes=True)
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
    state.write_text(state.read_text().replace('"format_version":1', '"format_version":2', 1))
    with pytest.raises(UserError, match="format version 2"):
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
    assert [group["reason"] for group in read_lines(folder.path / "groups.jsonl")[4:]] == ["limits_changed"] * 2 + [
        None
    ] * 2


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


def test_the_estimate_for_an_8b_model():
    config, model = load_config(["+recipe=terminal_bench_56gpu"]), ModelSource("", 8_190_000_000, 1, 1, [], "")
    assert "98.3 GB each, 294.8 GB of disk for 2 and the next, and 98.3 GB of" in checkpoint_needs(config, model)[0]
    assert "GB free" in checkpoint_needs(config, replace(model, parameters=10**15))[1]
    assert checkpoint_needs(config, replace(model, parameters=1))[1] is None
