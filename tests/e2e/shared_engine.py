"""One process in which vLLM and the learner take one model after another, since starting them is what takes time.

usage: python -m tests.e2e.shared_engine families OUTPUT_FOLDER FAMILY[:DTYPE|:lora]...
       python -m tests.e2e.shared_engine sample OUTPUT_FILE MODEL_FOLDER
"""

import json
import os
import sys
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

from skyrl_core.inference import cpu

os.environ.update(cpu.ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")

import torch
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.config import WeightTransferConfig
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader.reload import finish_reload, start_reload

from skyrl_core.checks.rehearsal import rehearse
from skyrl_core.config.load import load_config
from skyrl_core.inference.empty_model import inspect_models_in_this_process
from skyrl_core.inference.engine import Adapter, with_routing
from skyrl_core.learner.checkpoint_form import in_checkpoint_form, stored_groups
from skyrl_core.learner.export import gathered
from skyrl_core.learner.learner import Learner
from skyrl_core.learner.lora import save_for_engines
from skyrl_core.learner.packing import Sample
from skyrl_core.models.source import find_model
from skyrl_core.placement.layout import Node, plan_layout
from skyrl_core.runtime.engine_actor import engine_settings
from skyrl_core.runtime.learner_settings import learner_settings
from skyrl_core.trajectory import Reply, Turn
from skyrl_core.weight_sync.digest import digest
from skyrl_core.weight_sync.weights import RoundedWeights
from tests.support.families import FAMILIES, WITH_EXPERTS, save_tiny_family
from tests.support.family_jobs import PROMPT, REPLY_TOKENS, SAMPLING, plain_logprobs
from tests.support.models import save_tiny_model

# One token, several chunks of the delta net, and more than one pass of the engine.
PROMPTS = [[5], PROMPT, [(3 + 11 * i) % 250 for i in range(300)]]
OPTIONS = [
    "generator.engine_init_kwargs={max_model_len:512,kv_cache_memory_bytes:8388608}",
    "generator={max_num_batched_tokens:192,max_num_seqs:8}",
    f"generator.sampling_params={{temperature:{SAMPLING.temperature},top_p:{SAMPLING.top_p},top_k:{SAMPLING.top_k}}}",
]
REPLAY = "trainer.policy.fsdp_config.moe_router_replay"
_engines = []  # one that is freed would take the learner's process group with it


def forget_earlier_model():
    destroy_model_parallel()
    rotary_embedding._ROPE_DICT.clear()


class Engine:
    def __init__(self, folder, *options):
        self.config = load_config([f"trainer.policy.model.path={folder}", *OPTIONS, *options])
        self.model = find_model(self.config)
        layout = plan_layout(self.config, [Node(2, 0, 2**34)], self.model)
        self.settings = engine_settings(self.config, self.model, layout)
        forget_earlier_model()
        transfer = WeightTransferConfig(backend="gloo")
        self.llm = LLM(**self.settings.all_arguments(), weight_transfer_config=transfer)
        self.cached_tokens = 0
        self.adapter = None
        _engines.append(self)

    def sample(self, prompts):
        parameters = SamplingParams(**self.settings.sampling_arguments(SAMPLING, REPLY_TOKENS, 0, ignore_stop=True))
        requests = [TokensPrompt(prompt_token_ids=ids) for ids in prompts]
        outputs = self.llm.generate(requests, parameters, use_tqdm=False, lora_request=self.adapter)
        turns = []
        for prompt, output in zip(prompts, outputs, strict=True):
            self.cached_tokens += output.num_cached_tokens
            (piece,) = output.outputs
            ids = list(piece.token_ids)
            logprobs = [scores[token].logprob for token, scores in zip(ids, piece.logprobs, strict=True)]
            kept = [list(each) for each in piece.sampling_mask.token_ids]
            reply = Reply(ids, logprobs, [0] * len(ids), kept, "length")
            if self.settings.records_routing:
                reply = with_routing(reply, piece.routed_experts, len(prompt), start=0)
            turns.append(Turn(prompt, reply))
        return turns

    def two_turns(self):
        first = self.sample(PROMPTS)
        return first + self.sample([[*turn.context_ids, *turn.reply.token_ids, 7, 8, 9] for turn in first])

    def load(self, weights):
        def as_a_transfer_does(worker):
            model = worker.model_runner.get_model()
            start_reload(model)
            with weights.one_pass():
                for pair in weights.iter_full():
                    model.load_weights([pair])
            finish_reload(model, worker.model_config, worker.device)

        with torch.no_grad():
            self.llm.collective_rpc(as_a_transfer_does)
        assert self.llm.reset_prefix_cache()

    def differing(self, weights, placements):
        listed = [list(placements.values())]
        (found,), (expected,) = self.llm.collective_rpc("digests", args=(listed,)), weights.digests(listed)
        return [name for name, ours, theirs in zip(placements, found, expected, strict=True) if ours != theirs]


def gaps(learner, turns, others=None):
    ours = learner.logprobs([Sample([[turn] for turn in turns], 0, 0)])
    theirs = others or [logprob for turn in turns for logprob in turn.reply.logprobs]
    distances = (torch.tensor(ours) - torch.tensor(theirs)).abs()
    return {"mean": float(distances.mean()), "max": float(distances.max())}


def unrecorded(turns):
    return [Turn(turn.context_ids, replace(turn.reply, routing=None)) for turn in turns]


def train(learner, turns):
    return learner.step([[[Sample([[turn]], (-1) ** index, 0.01) for index, turn in enumerate(turns)]]], lr=3e-3)


def measure_adapter(folder, family):
    options = ["trainer.policy.model.lora={rank:8,alpha:32}", f"{REPLAY}={family in WITH_EXPERTS}"]
    engine = Engine(save_tiny_family(folder / "model", family), *options)
    settings = learner_settings(engine.config, engine.model, "cpu")
    learner = Learner(settings)
    turns = engine.sample(PROMPTS)
    train(learner, turns)
    written = save_for_engines(gathered(learner.optimizer.weights), settings.lora, torch.float32, folder / "adapter")
    (held,) = engine.llm.collective_rpc("load_adapter", args=(str(folder / "adapter"), 1))
    engine.adapter = Adapter(folder / "adapter", 1).request()
    return {
        "stale": gaps(learner, turns),
        "synced": gaps(learner, engine.sample(PROMPTS)),
        "holds_adapter": held == sorted(map(digest, written)),
    }


def save_with_repeated_head(folder):
    """As Qwen3-0.6B is published: the config ties the head, and the file has the embedding twice."""
    path = save_tiny_model(folder, "qwen3") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, path, {"format": "pt"})
    return folder


def save_model(folder, name):
    if name == "repeated_head":
        return save_with_repeated_head(folder)
    return save_tiny_family(folder, name) if name in FAMILIES else save_tiny_model(folder, name)


def measure(folder, family, dtype="float32"):
    options = [f"generator.model_dtype={dtype}", f"{REPLAY}={family in WITH_EXPERTS}"]
    engine = Engine(save_model(folder / "model", family), *options)
    learner = Learner(learner_settings(engine.config, engine.model, "cpu"))
    convert = partial(in_checkpoint_form, learner.model)
    weights = RoundedWeights(stored_groups(learner.model), convert, getattr(torch, dtype))
    (layout,) = engine.llm.collective_rpc("tensor_layout", args=(weights.describe(),))
    placements = {name: placement for name, placement in layout.items() if placement}
    turns = engine.two_turns()
    facts = {
        "loaded": gaps(learner, turns),
        "not_replayed": gaps(learner, unrecorded(turns)),
        "cached_tokens": engine.cached_tokens,
        "tensors": list(layout),
        "compared": list(placements),
        "expert_targets": [len(each["targets"]) for each in placements.values() if not each["is_ordered"]],
    }

    facts["metrics"] = train(learner, turns)
    facts |= {"stale": gaps(learner, turns), "stale_tensors": engine.differing(weights, placements)}
    engine.load(weights)
    turns = engine.two_turns()
    facts |= {"synced": gaps(learner, turns), "synced_tensors": engine.differing(weights, placements)}
    if dtype != "float32":
        return facts

    learner.export(folder / "export")
    engine.model.tokenizer().save_pretrained(folder / "export")
    facts["transformers"] = gaps(learner, turns, plain_logprobs(folder / "export", turns))
    facts["vllm"] = gaps(learner, Engine(folder / "export").sample(PROMPTS))
    forget_earlier_model()
    facts["findings"] = [finding.problem for finding in rehearse(engine.config, engine.model)]
    return facts


def main(command, output, *names):
    inspect_models_in_this_process()
    if command == "sample":
        (turn,) = Engine(*names).sample([PROMPT])
        Path(output).write_text(json.dumps({"token_ids": turn.reply.token_ids, "logprobs": turn.reply.logprobs}))
        return
    for name in names:
        folder = Path(output) / name.replace(":", "-")
        family, *variant = name.split(":")
        try:
            facts = measure_adapter(folder, family) if variant == ["lora"] else measure(folder, family, *variant)
        except Exception:
            facts = {"error": traceback.format_exc()}
        (Path(output) / f"{name}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # shutting dozens of engines down one by one would take a minute
