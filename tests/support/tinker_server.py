"""A real server in a subprocess, and the same training done with PEFT alone."""

import json
import os
import random
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.jobs import ROOT, Family, wait_until

KEYS = {"ada": "tml-" + "a" * 20, "bob": "tml-" + "b" * 20}
# With an eps this large, an update follows the gradient's size, and not only its sign.
ADAM = {"learning_rate": 0.02, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.1, "grad_clip_norm": 0.0}
LOSSES = [
    ("cross_entropy", None),
    ("importance_sampling", None),
    ("ppo", None),
    ("ppo", {"clip_low_threshold": 0.6, "clip_high_threshold": 1.05}),
    ("cispo", None),
    ("cispo", {"clip_low_threshold": 0.7, "clip_high_threshold": 1.3}),
    ("dro", {"beta": 0.3}),
    ("gspo", None),
    ("gspo", {"clip_low_threshold": 0.5, "clip_high_threshold": 2.0}),
]


class Server:
    def __init__(self, folder, model, ranks, overrides):
        self.model, self.ranks, self.folder, self.log = model, ranks, folder / "tinker", folder / "console.log"
        settings = [
            f"experiments_dir={folder}",
            f"trainer.policy.model.path={model}",
            "trainer.policy.model.lora={rank:8,alpha:12}",
            f"trainer.placement.policy_num_gpus_per_node={ranks}",
            "trainer.max_micro_batch_tokens=64",
            "generator.engine_init_kwargs={max_model_len:256,kv_cache_memory_bytes:33554432}",
            "server={port:0,model_name:tiny,max_models:3,max_samplers:6,max_request_bytes:1000000}",
            *overrides,
        ]
        variables = {"SKYRL_CORE_API_KEYS": ",".join(map("=".join, KEYS.items())), "CUDA_VISIBLE_DEVICES": ""}
        (self.folder / "endpoint.json").unlink(missing_ok=True)
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "entrypoints.serve", *settings]
            self.process = subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, stdout=log, stderr=log)
        self.family = Family(self.process.pid)

    def wait(self):
        endpoint = self.folder / "endpoint.json"
        wait_until(lambda: endpoint.exists() or self.process.poll() is not None, 900)
        assert endpoint.exists(), self.log.read_text()
        self.url = json.loads(endpoint.read_text())["url"]
        self.family.look()

    def files(self, path):
        """The folder of a checkpoint."""
        stem = self.folder / "checkpoints" / path.removeprefix("tinker://")
        return stem.with_name(f"{stem.name}.{json.loads(stem.with_name(f'{stem.name}.json').read_text())['token']}")

    def weights(self, path):
        return load_file(self.files(path) / "adapter_model.safetensors")


@contextmanager
def serving(folder, model, ranks=1, *overrides):
    server = Server(folder, model, ranks, overrides)
    try:
        server.wait()
        with patch.dict(os.environ, TINKER_BASE_URL=server.url):
            yield server
    finally:
        server.process.terminate()
        try:
            server.process.wait(120)
        finally:
            server.family.kill()


def rows(seed, loss, reference=None, count=5):
    """Tokens and a loss's inputs. Lengths are uneven, some prompts are shared, and targets are not the next tokens."""
    rng, found = random.Random(seed), []
    for index in range(count):
        tokens = [*range(12 * (index % 2)), *rng.choices(range(300), k=rng.randint(1, 25) if index else 1)]
        size, prompt = len(tokens), len(tokens) // 3
        inputs = {"target_tokens": rng.choices(range(300), k=size)}
        if loss == "cross_entropy":
            inputs["weights"] = [0.0] * prompt + [rng.uniform(-0.2, 0.5) for _ in range(size - prompt)]
        else:
            own = reference.logprobs(tokens, inputs["target_tokens"]).tolist()[prompt:]
            inputs["logprobs"] = [0.0] * prompt + [each + rng.uniform(-1, 1) * rng.choice([0.1, 1.8]) for each in own]
            inputs["advantages"] = [0.0] * prompt + [rng.uniform(-0.3, 0.3) for _ in own]
        if loss == "gspo" and index % 2:
            inputs["sequence_ratio_mask"] = [0.0] * (size - 3) + [1.0] * 3
        found.append(
            (tokens, {name: np.array(v, np.int64 if "tokens" in name else np.float32) for name, v in inputs.items()})
        )
    return found


class Reference:
    """The formulas of the API, a datum at a time, with none of our code."""

    def __init__(self, model, adapter=None):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, str(adapter), is_trainable=True)
        self.model.eval()
        self._trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained)

    def distributions(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1)

    def logprobs(self, tokens, targets):
        targets = torch.as_tensor(targets)
        return self.distributions(tokens).gather(1, targets.view(len(tokens), -1)).view(targets.shape)

    def loss(self, data, name, options=None):
        """And each datum's logprobs."""
        found = [self.logprobs(tokens, inputs["target_tokens"]) for tokens, inputs in data]
        given = [{key: torch.as_tensor(values) for key, values in inputs.items()} for _, inputs in data]
        return sum(_loss(name, p, inputs, options or {}).sum() for p, inputs in zip(found, given, strict=True)), found

    def step(self, learning_rate, beta1, beta2, eps, weight_decay, grad_clip_norm):
        norm = torch.nn.utils.clip_grad_norm_(self._trained, grad_clip_norm or torch.inf)
        self._optimizer.param_groups[0].update(
            lr=learning_rate, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay
        )
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm.item()

    def weights(self):
        return get_peft_model_state_dict(self.model, save_embedding_layers=False)


def _loss(name, p, inputs, options):
    if name == "cross_entropy":
        return -inputs["weights"] * p
    q, a = inputs["logprobs"], inputs["advantages"]
    ratio = (p - q).exp()
    low, high = {"ppo": (0.8, 1.2), "cispo": (0, 4)}.get(name, (1 - 3e-4, 1 + 4e-4))
    low, high = options.get("clip_low_threshold", low), options.get("clip_high_threshold", high)
    if name == "importance_sampling":
        return -ratio * a
    if name == "cispo":
        return -ratio.clamp(low, high).detach() * p * a
    if name == "dro":
        return (-p * a + 0.5 * options["beta"] * (p - q) ** 2)[q != 0]
    if name == "gspo":
        ratio = ((p - q)[inputs.get("sequence_ratio_mask", q) != 0].mean().detach() + p - p.detach()).exp()
    return -torch.minimum(ratio * a, ratio.clamp(low, high) * a)


def assert_same(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
