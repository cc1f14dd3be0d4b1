"""The short form of scripts/bench/scale, whose stand-ins must keep up with the real actors."""

import pytest

from scripts.bench.scale import scripted_job
from tests.support.jobs import read_lines
from tests.support.models import save_tiny_model

pytestmark = pytest.mark.timeout(600)
EPISODES = 32


def test_the_job_has_all_its_episodes_in_flight_at_once_and_takes_its_steps(tmp_path, tokenizer):
    model = save_tiny_model(tmp_path / "model", "qwen3", max_position_embeddings=32768)
    script = {"size": EPISODES, "latency": 0.1, "reply": [*tokenizer.encode("hello"), tokenizer.eos_token_id]}
    options = [
        "environment_class=scripts.bench.scale_job:Sleeper",
        "trainer={max_steps:2,train_batch_size:4,policy_mini_batch_size:null}",
        "trainer.fully_async={num_parallel_generation_workers:8,max_staleness_steps:1}",
        "generator.num_rollout_workers=1",
    ]
    with scripted_job(tmp_path, model, script, *options) as (job, _, engine):
        assert job.wait() == 0
        assert engine()["peak"] == EPISODES
    assert [line["step"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2]
