"""The NeMo Gym environment against a stand-in for Gym's head and agent. tests/e2e has the real servers."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import aiohttp
import pytest
import yaml
from aiohttp import web

from environments.nemo_gym.environment import NemoGym
from skyrl_core.errors import UserError
from tests.support.configs import quick_config
from tests.support.tool_models import Qwen, Speaker, tool_tokenizer, worker_for

HARBOR = "terminal_bench_config.harbor"
TOOL = {"name": "get_weather", "description": "", "parameters": {"type": "object", "properties": {}}}
SCRIPT = (Qwen.call("get_weather") + Qwen.after_calls, "Cold." + Qwen.end)


def row(**params):
    return {"responses_create_params": {"input": "Weather?", "tools": [TOOL | {"type": "function"}], **params}}


@pytest.fixture
async def gym(tmp_path, reserve_port):
    """A row's `Answer` is laid over the agent's, and its `act` makes the agent misbehave."""
    policy_port = reserve_port()
    posted, listener = [], socket.create_server(("127.0.0.1", 0))
    port, policy = listener.getsockname()[1], f"http://127.0.0.1:{policy_port}/v1/chat/completions"

    async def run(request):
        posted.append(given := await request.json())
        params, act = given["responses_create_params"], given.get("act")
        chat = {"messages": [{"role": "user", "content": params["input"]}], "user": params["user"]}
        chat |= {"max_tokens": params["max_output_tokens"], "tools": [{"type": "function", "function": TOOL}]}
        async with aiohttp.ClientSession() as session:
            while act not in ("ignore the policy", "hang"):
                async with session.post(policy, json=chat) as response:
                    if not response.ok:
                        break
                    chat["messages"].append(message := (await response.json())["choices"][0]["message"])
                if not message.get("tool_calls"):
                    break
                chat["messages"].append(
                    {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "-3"}
                )
                if act == "slow tool":
                    await asyncio.Event().wait()
        if act == "hang":
            await asyncio.Event().wait()
        return web.json_response({"reward": 0.5} | given.get("Answer", {}), status=500 if act == "fail" else 200)

    async def head(_):
        agent = {"host": "127.0.0.1", "port": port, "resources_server": {"name": "weather"}}
        return web.json_response(
            yaml.dump({"dry_run": False, "simple": {"responses_api_agents": {"simple_agent": agent}}})
        )

    def load(rows, *overrides):
        (tmp_path / "rows.jsonl").write_text("\r\n".join(map(json.dumps, rows)), "utf-8-sig")
        settings = f"nemo_gym={{head_url:'http://127.0.0.1:{port}',policy_port:{policy_port}}}"
        data = f"data.train_data=[{tmp_path / 'rows.jsonl'}]"
        config = quick_config(["+recipe=nemo_gym", settings, data, f"{HARBOR}.min_wait_sec=0", *overrides])
        return config, NemoGym.load_tasks(config, "train")

    async def play(rows, *overrides, script=SCRIPT):
        config, tasks = await asyncio.to_thread(
            load, rows, f"nemo_gym.agent_urls.simple=http://127.0.0.1:{port}", *overrides
        )
        engine = Speaker(tool_tokenizer("qwen3"), *script)
        async with worker_for(config, tmp_path, engine) as worker:
            return [(await worker(task))[0][0] for task in tasks], engine

    app = web.Application()
    app.add_routes([web.post("/run", run), web.get("/global_config_dict_yaml", head)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    yield SimpleNamespace(load=load, play=play, posted=posted, policy=policy, policy_port=policy_port, port=port)
    await runner.cleanup()


async def test_a_rows_cap_that_is_absent_null_tighter_or_looser(gym):
    rows = [row(), *(row(max_output_tokens=cap) for cap in (None, 7, 5000))]
    episodes, engine = await gym.play(rows, "generator.sampling_params.max_generate_length=30", script=["x" * 99])
    assert [sent["responses_create_params"]["max_output_tokens"] for sent in gym.posted] == [30, 30, 7, 30]
    assert engine.limits == [episode.summary().trained_tokens for episode in episodes] == [30, 30, 7, 30]


async def test_the_whole_length_is_capped_apart(gym):
    (cut,), engine = await gym.play([row()], "terminal_bench_config.model_info.max_input_tokens=900", script=SCRIPT[:1])
    assert (cut.reward, cut.error, cut.retried) == (0.5, "ContextLengthExceededError", ())
    assert len(cut.turns) > 2 and len(engine.prompts[-1]) <= 900


async def test_gyms_answers_map_to_treatments(gym):
    answers = [
        {"failure_kind": "agent_timeout"},
        {"mask_sample": True, "failure_kind": "judge_failed"},
        {"instance_config": {"mask_sample": True}},
        {"reward": None},
    ]
    rows = [row() | {"Answer": answer} for answer in answers] + [
        row() | {"act": a} for a in ("fail", "ignore the policy")
    ]
    episodes, engine = await gym.play(rows, f"{HARBOR}.max_retries=1")
    assert [(e.treatment, e.reward, e.error, e.retried) for e in episodes] == [
        ("passthrough", 0.5, None, ()),
        *[("mask", None, "GymMaskedSample", ())] * 2,
        *[("mask", None, "GymError", ("GymError",))] * 3,
    ]
    assert [[turn.reply.token_ids for turn in branch] for branch in episodes[0].branches] == [engine.replies[:2]]


async def test_a_timeout_is_the_models_once_it_has_been_asked(gym):
    rows = [row() | {"act": act} for act in ("slow tool", "hang")]
    (looping, unasked), _ = await gym.play(rows, "nemo_gym.timeout_sec=2", script=SCRIPT[:1])
    assert (looping.reward, looping.error, looping.retried) == (0, "GymTimeoutError", ())
    assert looping.summary().trained_tokens > 0
    assert (unasked.reward, unasked.error, unasked.retried) == (None, "GymTimeoutError", ())


async def test_one_address_serves_every_worker_and_no_stranger(gym, tmp_path):
    options = [f"nemo_gym.agent_urls.simple=http://127.0.0.1:{gym.port}", "generator.num_rollout_workers=2"]
    config, (task,) = await asyncio.to_thread(gym.load, [row()], *options)
    engines = [Speaker(tool_tokenizer("qwen3"), f"{word}{Qwen.end}") for word in ("first", "second")]

    async def said(play, name):
        episodes, _ = await play(task, name, 3)
        return {engines[0].tokenizer.decode(turn.reply.token_ids) for episode in episodes for turn in episode.turns}

    async def is_served():
        with suppress(aiohttp.ClientConnectionError):
            async with session.post(gym.policy, data="{}") as response:
                return response.status == 410

    async with AsyncExitStack() as later, aiohttp.ClientSession() as session:
        async with worker_for(config, tmp_path, engines[0]) as first:
            await said(first, "holds the address")
            second = await later.enter_async_context(worker_for(config, tmp_path, engines[1], index=1))
            assert await asyncio.gather(said(first, "a"), said(second, "b")) == [
                {"first<|im_end|>"},
                {"second<|im_end|>"},
            ]
            ended = gym.posted[-1]["responses_create_params"]["user"]
            bodies = [(json.dumps({"user": user}), 410) for user in (None, ended, "../" + ended, "0" * 16 + ended[16:])]
            for body, status in [*bodies, ("{", 400), ('{"user": 1}', 400)]:
                async with session.post(gym.policy, data=body) as response:
                    assert response.status == status and (await response.json())["error"]["message"]
        async with asyncio.timeout(30):  # no new episode is needed to take the address over
            while not await is_served():
                await asyncio.sleep(0.1)
        assert await said(second, "c") == {"second<|im_end|>"}


async def test_rows_and_servers_are_checked_before_the_run(gym):
    named = [row(), row() | {"agent_ref": {"name": "simple"}}, row() | {"task_source": "weather"}]
    assert len({task.id for task in (await asyncio.to_thread(gym.load, named))[1]}) == 3
    nowhere = f"http://127.0.0.1:{gym.policy_port}"
    faults = [
        ([row(), {"prompt": "Hi"}], [], "line 2: it has no responses_create_params"),
        *(([row(max_output_tokens=cap)], [], "line 1: its max_output_tokens") for cap in (0, "9", True, 1.5)),
        (
            [row() | {"agent_ref": {"name": "other"}}],
            [],
            "line 1: it asks for the agent other, and the agents are: simple",
        ),
        ([], [], "has no rows"),
        ([row()], [f"nemo_gym.head_url={nowhere}"], "Start Gym first"),
        ([row()], [f"nemo_gym.agent_urls.a={nowhere}"], "agent a does not answer"),
        ([row()], [f"nemo_gym.policy_port={gym.port}"], "Cannot listen"),
    ]
    for rows, overrides, cause in faults:
        with pytest.raises(UserError, match=cause):
            await asyncio.to_thread(gym.load, rows, *overrides)


async def test_a_call_to_a_route_that_is_no_tool_does_not_reach_gym(gym):
    (episode,), engine = await gym.play([row()], script=[Qwen.call("seed_session") + Qwen.after_calls, "ok" + Qwen.end])
    assert (episode.treatment, len(engine.replies)) == ("passthrough", 1)
