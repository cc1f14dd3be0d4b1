"""Exports in mid-run, which the ranks write behind the next step."""

import asyncio

import pytest

from skyrl_core.runtime.learner_actor import RankActor
from tests.support import resumable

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
    assert list(jobs.path.glob("exports/*/*")) == []
