"""The files of an export."""

import json
import threading

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from skyrl_core.learner import export
from skyrl_core.learner.checkpoint_export import CheckpointedPolicy
from skyrl_core.learner.lora import LoraSettings
from skyrl_core.learner.safetensors_writer import SafetensorsWriter, fill_files
from skyrl_core.models.stored_weights import StoredWeights
from tests.support.family_gradients import SAMPLES, new_learner
from tests.support.jobs import wait_until

pytestmark = pytest.mark.usefixtures("one_rank")


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_large_export_is_split_into_files_that_the_hub_takes(tmp_path, tiny_qwen, monkeypatch):
    assert export.EXPORT_FILE_BYTES <= 20e9
    monkeypatch.setattr(export, "EXPORT_FILE_BYTES", 100_000)
    new_learner(tiny_qwen).export(tmp_path)
    sizes = [sum(tensor.nbytes for tensor in load_file(path).values()) for path in tmp_path.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) <= 100_000
    exported, original = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (tmp_path, tiny_qwen))
    torch.testing.assert_close(exported, original, rtol=0, atol=0)


def test_bf16_rounds_the_weights_and_leaves_a_router_its_bias(tmp_path, tiny_family):
    folder = tiny_family("glm4_moe")
    new_learner(folder).export(tmp_path, torch.bfloat16)
    kept = ("e_score_correction_bias", "eh_proj.weight")
    expected = {name: each if name.endswith(kept) else each.bfloat16() for name, each in StoredWeights(folder).items()}
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, rtol=0, atol=0)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize("lora", [None, LoraSettings(4, 8, ("q_proj", "down_proj"))], ids=["whole", "lora"])
@pytest.mark.parametrize("name", ["glm4_moe", "gemma4_moe"])
def test_a_checkpoint_streams_into_the_very_files_that_the_learner_exports(tmp_path, tiny_family, name, lora):
    learner = new_learner(tiny_family(name), lora=lora)
    learner.step([[SAMPLES[3:]]], lr=1e-2)
    learner.state.save(tmp_path / "state")
    learner.export(tmp_path / "ranks", torch.bfloat16)
    wait_until((tmp_path / "state/rank_0.json").exists, 60)
    policy = CheckpointedPolicy(tmp_path / "state", learner._settings.policy, lora)
    policy.export(tmp_path / "alone", torch.bfloat16, adapter_only=False)
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "alone" / file).read_bytes() == (tmp_path / "ranks" / file).read_bytes()


@pytest.mark.parametrize("lora", [None, LoraSettings(4, 8, ("q_proj", "down_proj"))], ids=["whole", "lora"])
def test_a_background_export_has_the_weights_from_before_the_next_step(tmp_path, tiny_family, monkeypatch, lora):
    monkeypatch.setattr(export, "EXPORT_FILE_BYTES", 100_000)
    learner = new_learner(tiny_family("gemma4_moe"), lora=lora)
    learner.step([[SAMPLES[3:]]], lr=1e-2)
    learner.export(tmp_path / "before")
    stepped = threading.Event()
    write = SafetensorsWriter.write
    monkeypatch.setattr(SafetensorsWriter, "write", lambda *arguments: stepped.wait(60) and write(*arguments))
    (tmp_path / "behind").mkdir()
    export.BackgroundExport(learner.model, lora, tmp_path / "behind", torch.float32, tmp_path / "done")
    learner.step([[SAMPLES[3:]]], lr=1e-2)
    assert not (tmp_path / "done").exists()
    stepped.set()
    wait_until((tmp_path / "done").exists, 60)
    learner.export(tmp_path / "after")
    assert files_of(tmp_path / "behind") == files_of(tmp_path / "before") != files_of(tmp_path / "after")


def test_a_background_export_that_cannot_be_written_says_so_and_makes_no_report(tmp_path, tiny_qwen):
    model = new_learner(tiny_qwen).model
    (tmp_path / "model.safetensors").mkdir()
    writing = export.BackgroundExport(model, None, tmp_path, torch.float32, tmp_path / "done")
    with pytest.raises(RuntimeError, match=r"an export cannot be written.*model\.safetensors"):
        wait_until(writing.check, 60)
    assert not (tmp_path / "done").exists()


def test_tensors_of_any_dtype_and_shape_read_back(tmp_path):
    tensors = {
        "odd": torch.randn(3).bfloat16(),
        "transposed": torch.randn(2, 5).T,
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 4),
        "flags": torch.tensor([True, False, True]),
    }
    planned = {name: tensor.to("meta") for name, tensor in tensors.items()}
    writer = SafetensorsWriter(tmp_path, planned, fill_files(planned, 10**6))
    for name, tensor in tensors.items():
        assert not writer.is_complete
        writer.write(name, tensor)
    assert writer.is_complete
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), tensors, rtol=0, atol=0)
