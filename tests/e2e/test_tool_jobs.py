"""Real jobs whose tiny models have been taught a few tool calls by heart, and choose between a good and a bad one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from environments.documents.environment import Documents
from environments.nemo_gym.environment import NemoGym
from skyrl_core.config.load import load_config
from skyrl_core.storage.transcripts import Transcripts
from tests.support.gateways import serve
from tests.support.jobs import ROOT, Family, read_lines, wait_until
from tests.support.judges import StandInJudge
from tests.support.tool_models import Gemma, Qwen, Speaker, save_taught_model, tool_tokenizer, worker_for
from tests.support.verifiers import GUESSING, SETTINGS, needs_verifiers

GYM_VENV = Path(os.environ.get("GYM_VENV", ROOT / ".tools/nemo-gym"))


def settings(folder, recipe):
    return [
        f"+recipe={recipe}",
        f"experiments_dir={folder}",
        f"trainer.policy.model.path={folder / 'model'}",
        "trainer={run_name:run,train_batch_size:1,epochs:2,max_steps:2,ckpt_interval:0}",
        "trainer.policy.optimizer_config.lr=1e-4",
        "trainer.fully_async.max_staleness_steps=0",
        "generator.n_samples_per_prompt=10",
        "generator.sampling_params={max_generate_length:24,temperature:0.6,top_k:3,top_p:0.95}",
        "generator.engine_init_kwargs={max_model_len:4096,kv_cache_memory_bytes:67108864}",
    ]


async def teach(folder, overrides, environment, template, scripts, whole):
    """The episodes are played twice: first for a tokeniser that makes them short, and then for their ids."""
    config, tokenizer = load_config(overrides), tool_tokenizer(template, whole=whole)
    task = environment.load_tasks(config, "train")[0]
    for final in (False, True):
        episodes, texts = [], []
        for script in scripts:
            async with worker_for(config, folder, engine := Speaker(tokenizer, *script)) as play:
                episodes += (await play(task))[0]
            texts.append(tokenizer.decode(engine.prompts[-1]))
        tokenizer = tokenizer if final else tool_tokenizer(template, texts, 1200, whole)
    assert [episode.reward for episode in episodes] == [1, 0]
    save_taught_model(folder / "model", tokenizer, episodes)


def train(folder, overrides):
    """Returns the metrics and the episodes. Learner and engine agree only if both had the sampling settings."""
    command = [sys.executable, "-m", "entrypoints.main", *overrides]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    metrics = read_lines(folder / "run/metrics.jsonl")
    episodes = [episode for group in Transcripts(folder / "run").read() for episode in group.episodes]
    assert [(row["policy/updated"], row["reward/masked_episodes"]) for row in metrics] == [(1, 0)] * 2
    assert all(row["policy/logprob_gap"] < 1e-4 < row["policy/grad_norm"] for row in metrics)
    assert sum(row["policy/trained_tokens"] for row in metrics) == sum(
        t.sampled_tokens for e in episodes for t in e.turns
    )
    assert sum(row.get("tools/calls", 0) for row in metrics) == sum(t.tool_calls for e in episodes for t in e.turns)
    assert {turn.branch for episode in episodes for turn in episode.turns} == {0}
    assert (folder / "run/report.html").exists()
    return episodes


class MemoJudge(StandInJudge):
    def respond(self, line, query, headers, body):
        memo = json.loads(json.loads(body)["messages"][1]["content"])["deliverables"]["memo.md"]
        self.answers = [json.dumps({"verdict": "pass" if "fee" in memo else "fail"})]
        return super().respond(line, query, headers, body)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """The folder in which the first test that needs the documents' model teaches it."""
    return tmp_path_factory.mktemp("taught")


@pytest.mark.parametrize("rank", [0, 4], ids=["full weights", "LoRA"])
async def test_documents_with_gemmas_template_and_stop_tokens(tmp_path, taught, monkeypatch, rank):
    monkeypatch.setenv("OPENAI_API_KEY", "not-read")
    find = Gemma.call("glob", pattern="**/*x")
    reads = [Gemma.call("read", file_path=f"documents/{name}") for name in ("agreement.docx", "ledger.xlsx")]
    memos = [Gemma.call("write", file_path="memo.md", content=text) for text in ("The fee is due.", "No idea.")]
    scripts = [[calls + Gemma.after_calls for calls in (find, "".join(reads), memo)] + ["ok<turn|>"] for memo in memos]
    with MemoJudge() as judge:
        overrides = [
            *settings(tmp_path, "documents"),
            "data.generated_tasks={train:1,val:0}",
            f"rewards.judge={{model:openai/judge,api_base:'{judge.url}'}}",
            f"trainer.policy.model.lora.rank={rank}",
        ]
        if not (taught / "model").exists():
            await teach(taught, overrides, Documents, "gemma4_v10", scripts, [find, *reads, *memos])
        shutil.copytree(taught / "model", tmp_path / "model")
        episodes = train(tmp_path, overrides)
    assert {episode.reward for episode in episodes} == {0, 1}
    for episode in episodes:
        assert [turn.sampled for turn in episode.turns] == scripts[not episode.reward]
        found, contract, ledger, _ = (m["content"] for m in episode.conversation(3) if m["role"] == "tool")
        assert found == "documents/agreement.docx\ndocuments/ledger.xlsx"
        assert "bears a single fee" in contract and "| INV-101 |" in ledger


@pytest.mark.skipif(not (GYM_VENV / "installed").exists(), reason="scripts/nemo_gym has not installed Gym")
async def test_real_gym_servers(tmp_path, reserve_port):
    head, policy = reserve_port(), reserve_port()
    rows, log = tmp_path / "rows.jsonl", tmp_path / "gym.log"
    command = [ROOT / "scripts/nemo_gym", f"--head-port={head}", f"--policy-port={policy}", f"--rows={rows}"]
    with log.open("w") as file:
        gym = subprocess.Popen(command, stdout=file, stderr=file)
    family, call = Family(gym.pid), Qwen.call("get_weather", city="SF")
    scripts = [[f"<think>a</think>{call}<|im_end|>", "ok<|im_end|>"], ["<think>a</think>?<|im_end|>"]]
    try:
        wait_until(lambda: gym.poll() is not None or "Gym is ready" in log.read_text())
        assert gym.poll() is None, log.read_text()
        rows.write_text(rows.read_text().splitlines()[0])
        overrides = [
            *settings(tmp_path, "nemo_gym"),
            f"data.train_data=[{rows}]",
            f"nemo_gym={{head_url:'http://127.0.0.1:{head}',policy_port:{policy}}}",
            "generator.num_rollout_workers=2",
        ]
        await teach(tmp_path, overrides, NemoGym, "qwen3", scripts, [call])
        episodes = train(tmp_path, overrides)
        family.look()
        gym.terminate()
        assert gym.wait(60) == 0 and not family.alive()
    finally:
        family.kill()
        gym.wait()
    assert {episode.reward for episode in episodes} == {0, 1}
    for episode in episodes:
        assert [turn.sampled for turn in episode.turns] == scripts[not episode.reward]
        assert not episode.reward or "The weather in SF is cold." in episode.turns[1].context


@needs_verifiers
async def test_a_verifiers_environment_of_several_turns(tmp_path):
    scripts = [["3<|im_end|>", "7<|im_end|>"], ["3<|im_end|>", "9<|im_end|>"]]
    overrides = [*settings(tmp_path, "verifiers"), *SETTINGS, *GUESSING]
    chat = [("system", "Reply with a number."), ("user", "Guess my number."), ("assistant", "3"), ("user", "Higher.")]
    messages = [{"role": role, "content": content} for role, content in chat]
    records = []
    for script in scripts:  # without the library, which takes seconds to start
        async with serve(*script) as g:
            for length in (2, 4):
                await g.http.post("chat/completions", json={"messages": messages[:length]})
        records.append(g.attempt.record)
    save_taught_model(tmp_path / "model", g.engine.tokenizer, records)
    episodes = train(tmp_path, overrides)
    assert {episode.reward for episode in episodes} == {0, 1}
    for episode in episodes:
        assert [turn.sampled for turn in episode.turns] == scripts[not episode.reward]
        assert "Higher." in episode.turns[1].context
