"""The learner's distribution is the sampler's, also where top-p alone truncates and keeps thousands of tokens."""

import json
import math
import random
import tracemalloc
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer

from skyrl_core.errors import RunError
from skyrl_core.inference.engine import EngineSettings, ReplyParts
from skyrl_core.inference.remote import RemoteEngine
from skyrl_core.kept_sets import MAX_LISTED, bitmaps, holds, kept_set
from skyrl_core.learner.logprobs import HeadSettings, chunked_logprobs, linear_head, select_logits
from skyrl_core.learner.packing import Sample, pack
from skyrl_core.storage.spool import read_group, write_group
from skyrl_core.trajectory import Episode, Group, Turn
from tests.support import in_process
from tests.support.configs import quick_config

VOCABULARY, TEMPERATURE = 151_936, 0.8


@pytest.mark.parametrize("used", ["logprobs", "full_logprobs", "full_entropy"])
def test_chunks_give_the_gradient_of_the_one_result_that_a_loss_uses(used):
    logits = torch.randn(7, 11, generator=torch.Generator().manual_seed(0), requires_grad=True)
    targets = torch.arange(7)
    kept = torch.stack([targets, targets + 1], dim=1)
    found = chunked_logprobs(select_logits, logits, targets, kept, HeadSettings(chunk_bytes=88), 11, True)
    whole = logits.log_softmax(-1)
    expected = {
        "logprobs": logits.gather(1, kept).log_softmax(-1)[:, 0],
        "full_logprobs": whole[targets, targets],
        "full_entropy": -(whole.exp() * whole).sum(-1),
    }
    gradients = [torch.autograd.grad(each.sum(), logits) for each in (getattr(found, used), expected[used])]
    torch.testing.assert_close(*gradients)


def test_without_truncation_the_loss_holds_three_chunks_of_logits_at_once():
    """That is the number which the prediction of memory counts."""
    rows, vocabulary = 64, 4096
    chunk_bytes = 4 * rows * vocabulary
    weight, hidden = (torch.randn(count, 4, requires_grad=True) for count in (vocabulary, 5 * rows))
    head, settings = partial(linear_head, weight, None), HeadSettings(chunk_bytes=chunk_bytes)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = chunked_logprobs(head, hidden, torch.arange(5 * rows), None, settings, vocabulary, False)
        found.logprobs.sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert round(peak / chunk_bytes) == 3


def zipf_logits(vocabulary, exponent):
    ranks = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0)) + 1
    return -exponent * TEMPERATURE * ranks.double().log()


def nucleus(logits, top_p):
    """Returns the sampler's chance of each token that it can draw, in plain Python."""
    weights = sorted(((math.exp(logit / TEMPERATURE), token) for token, logit in enumerate(logits.tolist())))
    total, mass, kept = math.fsum(weight for weight, _ in weights), 0.0, {}
    while mass < top_p * total:
        weight, token = weights.pop()
        kept[token] = weight
        mass += weight
    return {token: weight / mass for token, weight in kept.items()}


def run_settings(top_p):
    config = quick_config([f"generator.sampling_params={{temperature:{TEMPERATURE},top_p:{top_p},top_k:-1}}"])
    sampling = config.generator.sampling_params.sampling
    return EngineSettings("model", "cpu", "float32", "gloo", 64, sampling.records_kept_sets, []), sampling


def learner_scores(logits, tokens, chances, settings, folder, whole=False):
    """The tokens go from an engine's answer through the spool and the packing to the learner's head."""
    parts = ReplyParts(settings.records_kept_sets)
    parts.add(tokens, [math.log(chances[token]) for token in tokens], [list(chances)] * len(tokens))
    reply = parts.finish([("0", 0, len(tokens))], "length")
    write_group(folder / "group", Group(0, "task", [Episode([[Turn([0], reply)]], 1.0)]))
    batch = pack([Sample(read_group(folder / "group").episodes[0].branches, 1, 1)], torch.device("cpu"))
    kept = batch.kept_ids if batch.kept_sets is None else batch.kept_sets
    head = HeadSettings(TEMPERATURE, chunk_bytes=2**21)
    return chunked_logprobs(
        select_logits, logits.expand(len(tokens), -1), batch.target_ids, kept, head, len(logits), whole
    )


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("top_p", "wide"), [(0.95, True), (0.7, False)])
def test_the_expected_gradient_is_that_of_the_samplers_expected_reward(tmp_path, top_p, wide, whole):
    logits = zipf_logits(1003, 1.0).requires_grad_()
    chances = nucleus(logits, top_p)
    assert (len(chances) > MAX_LISTED) == wide
    logprobs, entropy, *_ = learner_scores(logits, list(chances), chances, run_settings(top_p)[0], tmp_path, whole)
    shares = torch.tensor(list(chances.values()), dtype=torch.float64)
    assert torch.allclose(logprobs.double(), shares.log(), atol=1e-5)
    assert entropy[0].item() == pytest.approx(-(shares * shares.log()).sum().item(), abs=1e-4)
    gradient = partial(torch.autograd.grad, inputs=logits, retain_graph=True)
    assert gradient((shares * logprobs).sum())[0].norm() < 1e-6  # of a constant advantage
    rewards = torch.rand(len(shares), dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    expected = torch.zeros_like(logits)
    expected[list(chances)] = shares * (rewards - shares @ rewards) / TEMPERATURE
    assert torch.allclose(gradient((shares * rewards * logprobs).sum())[0], expected, atol=1e-6)


def test_a_nucleus_of_thousands_in_a_real_vocabulary_is_exact_and_small(tmp_path):
    logits = zipf_logits(VOCABULARY, 1.2)
    chances = nucleus(logits, 0.95)
    tokens = random.Random(0).sample(list(chances), 20)
    assert len(chances) > 5000
    logprobs, *_ = learner_scores(logits, tokens, chances, run_settings(0.95)[0], tmp_path)
    assert logprobs.tolist() == pytest.approx([math.log(chances[token]) for token in tokens], abs=1e-4)
    assert (tmp_path / "group").stat().st_size < 1.5 * len(chances) * len(tokens)


def test_a_streamed_reply_takes_at_most_a_bit_for_each_token_of_the_vocabulary():
    parts, rng = ReplyParts(with_kept_sets=True), np.random.default_rng(0)
    rows = [np.flatnonzero(rng.random(VOCABULARY) < 0.5) for _ in range(8)]
    tracemalloc.start()
    for row in rows:
        parts.add([int(row[0])], [-1.0], [row.tolist()])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.1 * len(rows) * VOCABULARY / 8
    assert len(parts.finish([("3", 0, len(rows))], "length").kept) == len(rows)


@pytest.mark.parametrize("size", [1, MAX_LISTED, MAX_LISTED + 1, 1003])
def test_a_stored_set_has_exactly_its_ids(size):
    ids = random.Random(size).sample(range(1003), size)
    stored = kept_set(ids)
    assert [token for token in range(1100) if holds(stored, token)] == sorted(ids)
    assert np.flatnonzero(np.unpackbits(bitmaps([stored], 1003)[0], bitorder="little")).tolist() == sorted(ids)


def test_engines_are_asked_for_the_kept_sets_exactly_where_sampling_truncates():
    settings, sampling = run_settings(0.9)
    arguments = settings.sampling_arguments(sampling, 8, 0, False)
    assert settings.fixed_arguments()["return_sampling_mask"] and settings.streams(arguments)
    assert arguments["top_p"] == 0.9 and arguments["top_k"] > VOCABULARY
    settings, sampling = run_settings(1.0)
    assert not settings.fixed_arguments()["return_sampling_mask"]
    assert settings.sampling_arguments(sampling, 8, 0, False)["top_k"] == -1


@pytest.mark.parametrize("kept", [None, [[5]], [[5], [8]]])
def test_a_reply_without_its_sets_is_an_error(kept):
    parts = ReplyParts(with_kept_sets=True)
    parts.add([5, 6], [-1.0, -1.0], kept)
    with pytest.raises(RuntimeError, match="the set that it was sampled from"):
        parts.finish([("0", 0, 2)], "stop")


async def test_a_server_streams_its_wide_sets(monkeypatch):
    rows = [list(range(start, VOCABULARY, 2)) for start in (0, 1)]
    pieces = [
        {"token_ids": row[:1], "logprobs": {"content": [{"logprob": -9}]}, "sampling_mask": [row]} for row in rows
    ]
    pieces[-1] |= {"finish_reason": "length", "weight_versions": [{"version": "4", "start": 0, "end": 2}]}
    events = [{"choices": [piece]} for piece in pieces]

    async def answer(request):
        if request.path != "/inference/v1/generate":
            return web.json_response({"results": [{}]})
        assert (await request.json())["stream"]
        return web.Response(text="".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

    app = web.Application()
    app.router.add_route("*", "/{route:.*}", answer)
    monkeypatch.setattr(RemoteEngine, "_check", lambda *_: None)
    settings, sampling = run_settings(0.9)
    arguments = settings.sampling_arguments(sampling, 2, 0, False)
    async with TestServer(app) as server:
        engine = RemoteEngine(settings, f"127.0.0.1:{server.port}")
        await engine.start()
        reply, _ = await engine.generate([1], sampling, 2, 0)
        events[-1] = {"error": {"message": "out of order"}}
        with pytest.raises(RuntimeError, match=r"broke off a reply.*out of order"):
            await engine._generate([1], arguments)
        await engine.close()
    assert (reply.token_ids, reply.versions, reply.kept) == ([0, 1], [4, 4], list(map(kept_set, rows)))


async def test_the_start_up_comparison_sees_a_learner_that_ignores_top_p(tmp_path, tiny_llama, monkeypatch):
    untruncated = in_process.Engine.generate

    async def generate(engine, prompt_ids, sampling, *rest):
        reply, load = await untruncated(engine, prompt_ids, sampling, *rest)
        return replace(reply, logprobs=[logprob - math.log(sampling.top_p) for logprob in reply.logprobs]), load

    monkeypatch.setattr(in_process.Engine, "generate", generate)
    job = in_process.Run(tmp_path, tiny_llama, monkeypatch)
    with pytest.raises(RunError, match="disagree on the same weights"):
        await job("generator.sampling_params={top_p:0.95,top_k:-1}", "trainer.max_steps=1")
