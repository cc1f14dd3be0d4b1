"""A learner whose state goes to the host between its steps."""

import pytest
import torch

from skyrl_core.algorithms.losses import LossSettings
from skyrl_core.algorithms.returns import ReturnSettings
from skyrl_core.learner import parking
from skyrl_core.learner.critic import CriticSettings
from skyrl_core.learner.lora import LoraSettings
from skyrl_core.learner.sharding import ModelSettings
from tests.support.family_gradients import SAMPLES, new_learner
from tests.support.twin_actors import moved

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize("kind", ["lora", "reference and critic"])
def test_parking_moves_every_shard_and_changes_no_step(tiny_qwen, monkeypatch, kind):
    model = ModelSettings(str(tiny_qwen))
    options = {"reference": model, "critic": CriticSettings(model), "returns": ReturnSettings()}
    if kind == "lora":
        options = {"lora": LoraSettings(rank=2, alpha=4, targets=("q_proj", "down_proj"))}

    def learner_after(between_steps):
        torch.manual_seed(0)
        learner = new_learner(tiny_qwen, loss=LossSettings(kl_coefficient=0.1), **options)
        metrics = []
        for _ in range(3):
            between_steps(learner)
            metrics.append(learner.step([[SAMPLES[:2]]], lr=1e-3, critic_lr=1e-3))
        return learner, metrics

    def all_shards(learner):
        models = {learner.model, learner._reference.model, *([learner._critic.model] if learner._critic else [])}
        optimizers = [learner.optimizer, *([learner._critic.optimizer] if learner._critic else [])]
        moments = [state["exp_avg"] for each in optimizers for state in each.moments().values()]
        return [each.detach()._local_tensor for each in moments + [w for m in models for w in m.parameters()]]

    def park_and_return(learner):
        on_device = all_shards(learner)
        learner.parking.park_moments()
        learner.parking.park()
        assert all(shard.isnan().all() for shard in on_device)
        learner.parking.unpark()

    monkeypatch.setattr(parking, "moved", moved)
    plain, expected = learner_after(lambda _: None)
    parked, found = learner_after(park_and_return)
    assert found == expected
    for name, weight in plain.optimizer.weights.items():
        assert torch.equal(parked.model.get_parameter(name).full_tensor(), weight.full_tensor())
