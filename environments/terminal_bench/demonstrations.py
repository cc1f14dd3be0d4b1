"""terminus-2 episodes in real sandboxes, in which a task's solution is typed a line a turn."""

import asyncio
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from aiohttp import web

from environments.terminal_bench.trials import TrialRunner
from skyrl_core.config.schema import Config
from skyrl_core.trajectory import Task

_COMMAND_SEC = 0.3


def _replies(task: Task) -> list[str]:
    """terminus-2 asks whether the task is really complete, so that is said twice."""
    script = Path(task.source, "solution/solve.sh").read_text("utf-8-sig")
    lines = [line.strip() for line in script.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    turns = [{"commands": [{"keystrokes": f"{line}\n", "duration": _COMMAND_SEC}]} for line in lines]
    done = {"commands": [], "task_complete": True}
    return [json.dumps({"analysis": "", "plan": ""} | turn) for turn in [*turns, done, done]]


async def demonstrate(config: Config, tasks: Sequence[Task]) -> list[dict[str, Any]]:
    """A row for each task, with `task`, `messages`, `reward` and `error`."""
    scripts, chats = [_replies(task) for task in tasks], list[Any]([[] for _ in tasks])

    async def answer(request: web.Request) -> web.Response:
        index, messages = int(request.match_info["index"]), (await request.json())["messages"]
        turn = min(sum(message["role"] == "assistant" for message in messages), len(scripts[index]) - 1)
        chats[index] = [*messages, reply := {"role": "assistant", "content": scripts[index][turn]}]
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
        return web.json_response({"choices": [{"index": 0, "message": reply, "finish_reason": "stop"}], "usage": usage})

    app, places = web.Application(), asyncio.Semaphore(config.terminal_bench_config.harbor.n_concurrent_trials)
    app.router.add_post("/{index}/chat/completions", answer)
    await (server := web.AppRunner(app)).setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()

    async def play(index: int, task: Task) -> dict[str, Any]:
        async with places:
            outcome = await runner.run(
                task, f"demonstration-{index}", f"http://127.0.0.1:{server.addresses[0][1]}/{index}"
            )
        error = outcome.failure and outcome.failure.lineage[0]
        return {"task": task.id, "messages": chats[index], "reward": outcome.reward, "error": error}

    try:
        with tempfile.TemporaryDirectory() as folder:
            runner = TrialRunner(config, Path(folder))
            return await asyncio.gather(*map(play, range(len(tasks)), tasks))
    finally:
        await server.cleanup()
