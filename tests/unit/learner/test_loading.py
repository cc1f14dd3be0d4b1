"""Checkpoints as they are published or saved, into the learner and out again."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from skyrl_core.learner.learner import Learner
from skyrl_core.learner.sharding import ModelSettings, load_sharded
from skyrl_core.models.stored_weights import StoredWeights
from tests.support.families import FAMILIES, save_tiny_family
from tests.support.family_gradients import SAMPLES, new_learner, plain_logprobs, plain_model
from tests.support.jobs import wait_until

pytestmark = pytest.mark.usefixtures("one_rank")
UNTRAINED = ("vision", "visual", "multi_modal", "mtp.", "eh_proj", "e_score_correction_bias", "layer_scalar")


def weights_of(folder, **overrides):
    model = load_sharded(ModelSettings(str(folder), overrides), "cpu", trainable=True, checkpointing=False)
    return {name: weight.full_tensor() for name, weight in model.named_parameters()}


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_is_a_whole_checkpoint_in_the_published_layout(tmp_path, tiny_family, name):
    folder = tiny_family(name)
    learner = new_learner(folder)
    learner.step([[SAMPLES]], lr=1e-3)
    learner.export(tmp_path)
    before, after = StoredWeights(folder), load_file(tmp_path / "model.safetensors")
    assert {key: tensor.shape for key, tensor in after.items()} == {key: before.shape(key) for key in before}
    assert all(before.blank(key).dtype == before[key].dtype for key in before)
    unchanged = {key for key, tensor in after.items() if torch.equal(tensor, before[key].float())}
    assert unchanged == {key for key in before if any(part in key for part in UNTRAINED)}

    config, original = (json.loads((each / "config.json").read_text()) for each in (tmp_path, folder))
    assert (config["architectures"], config["model_type"]) == (original["architectures"], original["model_type"])
    assert "quantization_config" not in config
    assert (tmp_path / "preprocessor_config.json").exists() == ("vision_config" in config)
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == 264
    with torch.no_grad():
        assert torch.cat(plain_logprobs(plain_model(tmp_path))).tolist() == pytest.approx(
            learner.logprobs(SAMPLES), abs=1e-4
        )


@pytest.mark.parametrize("shards", [1, 2])
def test_pickled_weights_load_as_safetensors_do(tmp_path, tiny_family, shards):
    folder = shutil.copytree(tiny_family("mixtral"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    files = {
        key: f"pytorch_model-{index % 2}.bin" if shards > 1 else "pytorch_model.bin"
        for index, key in enumerate(weights)
    }
    for file in set(files.values()):
        torch.save({key: weights[key] for key in files if files[key] == file}, folder / file)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    torch.testing.assert_close(weights_of(folder), weights_of(tiny_family("mixtral")), rtol=0, atol=0)


def test_more_than_ten_experts_keep_their_order_and_mixed_dtypes_their_digits(tmp_path):
    save_tiny_family(tmp_path, "qwen3_next", num_experts=12)
    weights = load_file(tmp_path / "model.safetensors")
    mixed = {key: tensor if key.endswith("A_log") else tensor.bfloat16() for key, tensor in weights.items()}
    save_file(mixed, tmp_path / "model.safetensors")
    expected = dict(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).named_parameters())
    torch.testing.assert_close(weights_of(tmp_path), expected, rtol=0, atol=0)


def test_fp8_blocks_are_widened_as_transformers_does(tmp_path, tiny_family):
    folder = shutil.copytree(tiny_family("deepseek_v3"), tmp_path / "model")
    weights = {key: tensor.bfloat16() for key, tensor in load_file(folder / "model.safetensors").items()}
    for key in [key for key in weights if "proj" in key]:
        weights[f"{key}_scale_inv"] = torch.rand(*(size // 16 for size in weights[key].shape)) + 0.5
        weights[key] = weights[key].to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    widening = FineGrainedFP8Config(dequantize=True, weight_block_size=(16, 16))
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=widening)
    torch.testing.assert_close(weights_of(folder), dict(expected.named_parameters()), rtol=0, atol=0, check_dtype=False)


def test_a_stored_head_is_kept_although_the_config_ties_it(tmp_path, tiny_family):
    folder = shutil.copytree(tiny_family("mistral3"), tmp_path / "model")
    edit_config(folder, tie_word_embeddings=True)
    torch.testing.assert_close(weights_of(folder), weights_of(tiny_family("mistral3")), rtol=0, atol=0)


def test_overrides_reach_the_language_model_of_a_multimodal_checkpoint(tmp_path, tiny_family):
    settings = new_learner(tiny_family("mistral3"))._settings
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    stretched = Learner(type(settings)(ModelSettings(settings.policy.folder, {"rope_parameters": rope})))
    stretched.export(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["text_config"]["rope_parameters"] == rope
    assert stretched.logprobs(SAMPLES) != pytest.approx(Learner(settings).logprobs(SAMPLES), abs=1e-2)


def test_a_checkpoint_of_qwen3_5_without_its_wrapper_resumes(tmp_path, tiny_family):
    """The first release fine-tuned it as `AutoModelForCausalLM` builds it."""
    AutoModelForCausalLM.from_pretrained(tiny_family("qwen3_5")).save_pretrained(tmp_path / "text")
    earlier, later = new_learner(tmp_path / "text"), new_learner(tiny_family("qwen3_5"))
    assert "model.norm.weight" in earlier.optimizer.weights.keys() - later.optimizer.weights.keys()
    earlier.step([[SAMPLES]], lr=1e-3)
    earlier.state.save(tmp_path / "state")
    wait_until((tmp_path / "state/rank_0.json").exists, 60)
    later.state.load(tmp_path / "state")
    for learner in (earlier, later):
        learner.step([[SAMPLES]], lr=1e-3)
    assert later.logprobs(SAMPLES) == earlier.logprobs(SAMPLES)
