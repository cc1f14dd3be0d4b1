"""Exports in mid-run, which the ranks write behind the next step."""

import asyncio
import re
import signal

import pytest

from skyrl_core.runtime.learner_actor import RankActor
from skyrl_core.storage.run_folder import RunFolder
from tests.support import resumable
from tests.support.configs import quick_config

EVERY_SECOND_STEP = "trainer={hf_save_interval:2,ckpt_interval:3}"


class SlowDisk(resumable.Rank):
    """It writes an export only once another step has been taken, and a while after that."""

    async def export(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "steps").write_text(str(len(self._jobs.weights)))

    async def begin_export(self, folder, reports):
        self._writing = asyncio.create_task(self._write(folder, reports[self._rank], len(self._jobs.weights)))

    async def _write(self, folder, report, steps):
        while len(self._jobs.weights) == steps and not self._jobs.abandons:
            await asyncio.sleep(0.01)
        await asyncio.sleep(3)
        (folder / "steps").write_text(str(steps))
        report.touch()

    async def save(self, folder):
        self._jobs.exports_at_saves.append((len(self._jobs.weights), exports(self._jobs)))
        await super().save(folder)


class FullDisk(resumable.Rank):
    has_failed = False

    async def begin_export(self, folder, reports):
        self.has_failed = True

    async def check_export(self):
        if self.has_failed:
            raise RuntimeError("an export cannot be written")


def exports(jobs):
    """Returns the steps of the exports that have appeared, each of which must be whole."""
    steps = []
    for folder in sorted(jobs.path.glob("exports/global_step_*/policy")):
        assert [path.name for path in folder.iterdir()] == ["steps"]
        steps.append(int((folder / "steps").read_text()))
        assert folder.parent.name == f"global_step_{steps[-1]}"
    return steps


@pytest.fixture
def jobs(tmp_path, tiny_qwen, monkeypatch):
    jobs = resumable.Jobs(tmp_path, tiny_qwen, monkeypatch)
    jobs.backend.stand_ins[RankActor] = SlowDisk
    jobs.exports_at_saves = []
    return jobs


def test_the_next_step_does_not_wait_for_an_export_and_a_later_checkpoint_does(jobs):
    assert jobs.start(EVERY_SECOND_STEP) == "completed"
    assert exports(jobs) == [2, 4, 6]
    assert jobs.exports_at_saves == [(3, [2]), (6, [2, 4])]


@pytest.mark.parametrize("ckpt_interval", [0, 4])
@pytest.mark.parametrize("crash", [False, True])
def test_a_job_that_ends_early_finishes_its_export(jobs, crash, ckpt_interval):
    status = jobs.start(EVERY_SECOND_STEP, f"trainer.ckpt_interval={ckpt_interval}", stop_after=3, crash=crash)
    assert status == ("failed" if crash else "interrupted")
    assert exports(jobs) == [2]


def test_an_export_that_cannot_be_written_fails_the_run_and_leaves_the_checkpoint_of_its_step(jobs):
    jobs.backend.stand_ins[RankActor] = FullDisk
    assert jobs.start(EVERY_SECOND_STEP, "trainer.ckpt_interval=2") == "failed"
    assert "an export cannot be written" in (jobs.path / "summary.json").read_text()
    assert [path.name for path in jobs.path.glob("checkpoints/global_step_*")] == ["global_step_2"]
    assert list((jobs.path / "exports").iterdir()) == []


def test_an_export_that_cannot_begin_leaves_no_folder(jobs):
    class Rank(resumable.Rank):
        async def begin_export(self, folder, reports):
            (folder / "config.json").touch()
            raise OSError("No space left on device")

    jobs.backend.stand_ins[RankActor] = Rank
    assert jobs.start(EVERY_SECOND_STEP) == "failed"
    assert list((jobs.path / "exports").iterdir()) == []


@pytest.mark.parametrize("ckpt_interval", [0, 4])
@pytest.mark.parametrize("ending", ["it was given up", "the disk is full"])
def test_an_export_that_is_lost_after_a_signal_is_named_and_the_run_stays_interrupted(jobs, ending, ckpt_interval):
    class Rank(resumable.Rank):
        async def begin_export(self, folder, reports):
            pass

        async def check_export(self):
            if len(jobs.weights) == 3:
                await asyncio.sleep(60)  # by then, only the export is left to wait for
                if ending == "the disk is full":
                    raise RuntimeError(ending)
                signal.raise_signal(signal.SIGINT)

    jobs.backend.stand_ins[RankActor] = Rank
    assert jobs.start(EVERY_SECOND_STEP, f"trainer.ckpt_interval={ckpt_interval}", stop_after=3) == "interrupted"
    assert re.search(f"The export of step 2 is lost: .*{ending}", (jobs.path / "logs/driver.log").read_text())
    assert list((jobs.path / "exports").iterdir()) == []
    assert (jobs.path / "checkpoints/global_step_3").exists() == bool(ckpt_interval)


def test_a_resume_deletes_what_a_kill_has_left_of_exports_and_names_those_that_it_cannot_make_up(jobs, capsys):
    assert jobs.start("trainer.ckpt_interval=4", stop_after=3) == "interrupted"
    for step in (2, 3):
        (jobs.path / f"exports/.unfinished-{step}-abcd").mkdir()
    assert jobs.start("trainer={ckpt_interval:4,hf_save_interval:3}") == "completed"
    assert sorted(path.name for path in (jobs.path / "exports").iterdir()) == ["global_step_3", "global_step_6"]
    assert re.findall(r"export of step (\d) is lost", "".join(capsys.readouterr())) == ["2"]


@pytest.mark.parametrize("interval", [-1, 2])
def test_every_node_must_see_the_exports_only_if_all_ranks_write_them(tmp_path, interval):
    settings = [f"experiments_dir={tmp_path}", f"trainer={{export_path:{tmp_path}/models,hf_save_interval:{interval}}}"]
    folder = RunFolder(quick_config(settings))
    folder.create()
    assert all(marker.exists() for marker in folder.markers)
    assert (tmp_path / "models" in [marker.parent for marker in folder.markers]) == (interval > 0)
