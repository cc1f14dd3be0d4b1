"""Checkpoints as models, and the best export, with a real learner in this process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from entrypoints import evaluate, export, sft
from skyrl_core.rollout.environment import Outcome
from skyrl_core.runtime.engine_actor import EngineActor
from skyrl_core.storage.run_folder import RunFolder
from tests.support import in_process
from tests.support.jobs import read_lines
from tests.support.played_jobs import PlayedJob
from tests.support.resuming import without_ray

LORA = "trainer.policy.model.lora"


def fine_tune(folder, model, *overrides):
    for name, question in (("train", "Say"), ("val", "Tell")):
        chats = [
            [{"role": "user", "content": f"{question} {n}"}, {"role": "assistant", "content": "yes"}] for n in "ab"
        ]
        (folder / f"{name}.json").write_text(json.dumps([{"messages": chat} for chat in chats]))
    arguments = [
        f"experiments_dir={folder}",
        f"trainer.policy.model.path={model}",
        f"data.train_data=[{folder / 'train.json'}]",
        f"data.val_data=[{folder / 'val.json'}]",
        "trainer={run_name:run,train_batch_size:2,epochs:3,ckpt_interval:1,max_ckpts_to_keep:0,hf_save_interval:1}",
        "trainer={eval_interval:1,keep_best_export:true}",
        "trainer.policy.optimizer_config={lr:0.01,num_warmup_steps:0,scheduler:constant}",
        "generator.engine_init_kwargs.max_model_len=128",
    ]
    with without_ray(folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "_lock", lambda *_: None)
        assert sft.main([*arguments, *overrides]) == 0
    return folder / "run"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "best.json"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_qwen):
    return fine_tune(tmp_path_factory.mktemp("full"), tiny_qwen)


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, tiny_qwen):
    return fine_tune(tmp_path_factory.mktemp("lora"), tiny_qwen, f"{LORA}={{rank:4,export:adapter}}")


def test_a_checkpoint_becomes_the_very_files_that_the_run_exported(run, tmp_path):
    assert export.main([str(run / "checkpoints/global_step_2"), str(tmp_path / "new/two")]) == 0
    assert export.main([str(run), str(tmp_path / "new/newest")]) == 0
    assert files_of(tmp_path / "new/two") == files_of(run / "exports/global_step_2/policy")
    assert files_of(tmp_path / "new/newest") == files_of(run / "exports/global_step_3/policy")
    assert files_of(tmp_path / "new/two") != files_of(tmp_path / "new/newest")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["newest", "two"]


def test_every_export_stops_where_the_run_did(tmp_path, tiny_qwen):
    model = shutil.copytree(tiny_qwen, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(model)
    end_of_turn = tokenizer.eos_token_id
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    configs = list(fine_tune(tmp_path, model).glob("exports/**/generation_config.json"))
    assert len(configs) == 4
    for file in configs:
        assert set(json.loads(file.read_text())["eos_token_id"]) == {end_of_turn, tokenizer.eos_token_id}


def test_a_lora_checkpoint_is_merged_as_peft_would_merge_its_adapter(lora_run, tiny_qwen, tmp_path):
    from peft import PeftModel

    assert export.main([str(lora_run), str(tmp_path / "adapter")]) == 0
    assert export.main([str(lora_run), str(tmp_path / "merged"), f"{LORA}.export=merged"]) == 0
    name = "adapter_model.safetensors"
    assert files_of(tmp_path / "adapter")[name] == files_of(lora_run / "exports/global_step_3/policy")[name]
    base = AutoModelForCausalLM.from_pretrained(tiny_qwen, dtype=torch.float32)
    expected = PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict(), expected)


def test_what_cannot_be_exported_is_named_and_nothing_is_written(run, tiny_llama, tmp_path, capsys):
    damaged = shutil.copytree(run / "checkpoints/global_step_1", tmp_path / "damaged")
    next(damaged.glob("learner/*.distcp")).write_bytes(b"cut")
    output = tmp_path / "out"
    for arguments, message in [
        ([damaged, output], "has changed since it was written"),
        ([tmp_path / "absent", output], "state.json is missing"),
        ([run, damaged], "exists already"),
        ([run, output, f"trainer.policy.model.path={tiny_llama}"], "is of another model"),
        ([run, output, "trainer.policy.model.path=/absent"], "needs the model that its run began with"),
        ([run, output, "trainer.sed=1"], "Did you mean trainer.seed?"),
    ]:
        assert export.main(list(map(str, arguments))) == 2
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [damaged]


def test_an_export_gets_no_template_that_was_edited_since(run, tiny_qwen, tmp_path, capsys):
    model = shutil.copytree(tiny_qwen, tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text(f"Edited. {template.read_text()}")
    arguments = [str(run), str(tmp_path / "out"), f"trainer.policy.model.path={model}"]
    assert export.main(arguments) == 2
    assert "The chat template has changed" in capsys.readouterr().err
    assert export.main([*arguments, "generator.engine_init_kwargs.custom_chat_template_chat_completion_path=null"]) == 0


def test_a_mapping_changes_only_its_own_keys_of_a_saved_config(lora_run, tmp_path):
    assert export.main([str(lora_run), str(tmp_path / "merged"), f"{LORA}={{export:merged}}"]) == 0
    assert (tmp_path / "merged/model.safetensors").exists()


def test_an_evaluation_gives_its_engines_a_checkpoints_weights(run, tmp_path, monkeypatch):
    served = []

    class Engine(in_process.Engine):
        def __init__(self, process, settings):
            super().__init__()
            served.append(load_file(Path(settings.model_dir, "model.safetensors")))

    checkpoint = run / "checkpoints/global_step_2"
    job = PlayedJob(tmp_path, checkpoint, monkeypatch)
    job.backend.stand_ins[EngineActor] = Engine
    job.ending = lambda task, sample: Outcome(1.0)
    assert job.start(evaluate.main, "generator.eval_n_samples_per_prompt=1") == 0
    expected = load_file(run / "exports/global_step_2/policy/model.safetensors")
    torch.testing.assert_close(served, [expected], atol=0, rtol=0)
    assert str(checkpoint) in (job.path / "config.yaml").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_fine_tuning_keeps_the_export_with_the_lowest_validation_loss(run):
    best = min(read_lines(run / "metrics.jsonl"), key=lambda row: row["eval/loss"])
    record = json.loads((run / "exports/best/best.json").read_text())
    assert (record["step"], record["value"]) == (best["step"], best["eval/loss"]) and best["step"] > 0
    assert files_of(run / "exports/best") == files_of(run / f"exports/global_step_{best['step']}/policy")
