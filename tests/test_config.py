import subprocess
import sys

import pytest
import yaml

from skyrl_core.config.load import load_config
from skyrl_core.config.schema import Config, leaves
from skyrl_core.config.support import notices
from skyrl_core.errors import UserError
from tests.support.jobs import ROOT

PRODUCTION = [
    "+terminal_bench_config=terminal_bench",
    "trainer.policy.model.path=m",
    "trainer.algorithm.advantage_estimator=rloo_n",
    "trainer.algorithm.use_kl_loss=false",
    "generator.inference_engine_tensor_parallel_size=1",
]


def test_defaults_then_recipe_then_command_line():
    quickstart = load_config([])
    assert quickstart == load_config(["+recipe=quickstart"])
    assert quickstart.trainer.policy.optimizer_config.lr != load_config(PRODUCTION).trainer.policy.optimizer_config.lr
    both = load_config(["trainer.max_steps=3", "+recipe=quickstart", "+terminal_bench_config=terminal_bench"])
    assert (both.trainer.max_steps, both.terminal_bench_config.harbor.name) == (3, "bash-block")
    assert notices(quickstart) == []


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("trainer.policy.optimizer_config.lr=8e-6", 8e-6),
        ("trainer.policy.optimizer_config.lr=1", 1),
        ("+trainer.seed=5", 5),
        ("++trainer.seed=5", 5),
        ("trainer.max_steps=null", None),
        ("trainer.run_name=2026", "2026"),
        ("trainer.run_name='quoted name'", "quoted name"),
        ("experiments_dir=/tmp/données (2)/it's, a=b", "/tmp/données (2)/it's, a=b"),
        ("data.train_data=[a b,/c]", ["a b", "/c"]),
        ('data.train_data=["a,b"]', ["a,b"]),
        ("data.train_data=[/données (2), b]", ["/données (2)", "b"]),
        ("trainer.max_steps=${trainer.seed}", 42),
    ],
)
def test_values_as_people_type_them(override, expected):
    assert leaves(load_config([override]))[override.lstrip("+").partition("=")[0]] == expected


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("trainer.max_step=3", "Unknown key trainer.max_step. Did you mean trainer.max_steps?"),
        ("+trainer.max_step=3", "Did you mean trainer.max_steps?"),
        ("traner.seed=3", "Unknown key traner.seed. Did you mean trainer.seed?"),
        ("trainer.lr=3", "Did you mean trainer.policy.optimizer_config.lr?"),
        ("trainer.seed=abc", "trainer.seed='abc'"),
        ("trainer.seed=true", "trainer.seed=True"),
        ("trainer.train_batch_size=0", "trainer.train_batch_size=0"),
        ("trainer.policy.optimizer_config.lr=nan", "finite"),
        ("trainer.algorithm.loss_reduction=mean", "sequence_mean"),
        ("trainer.run_name=../up", "trainer.run_name"),
        ("trainer.seed", "KEY=VALUE"),
        ("trainer.seed=1,2", "trainer.seed"),
        ("data.train_data=[a", "data.train_data"),
        ("trainer.seed=${nowhere}", "nowhere"),
        ("+recipe=quikstart", "quickstart"),
        ("trainer.policy_mini_batch_size=1", "must equal"),
        ("trainer.policy.fsdp_config.fsdp_size=3", "divide"),
        ("generator.n_samples_per_prompt=2", "every advantage would be zero"),
    ],
)
def test_mistakes_name_their_cause(override, cause):
    with pytest.raises(UserError) as error:
        load_config([override])
    assert cause in str(error.value)


def test_everything_unsupported_is_named_at_once():
    with pytest.raises(UserError) as error:
        load_config(["+terminal_bench_config=terminal_bench"])
    for key in ("advantage_estimator", "use_kl_loss", "tensor_parallel_size", "model.path"):
        assert key in str(error.value)


def test_keys_without_effect_are_listed():
    keys = ["trainer.ckpt_interval", "trainer.algorithm.eps_clip_high", "trainer.ref.fsdp_config.fsdp_size"]
    listed = " ".join(notices(load_config([f"{key}=1" for key in keys])))
    assert all(key in listed for key in keys)
    assert not notices(load_config([f"{keys[1]}=1", "trainer.algorithm.clip_reference=sampler"]))
    assert "gpu_memory_utilization" in notices(load_config([]), on_cpu=True)[0]
    assert "trainer.eval_interval" in notices(load_config([]), validates=False)[0]
    assert "min_p" in notices(load_config(["terminal_bench_config.harbor.extra_body.min_p=0.1"]))[0]
    assert "two error lists" in notices(load_config(["terminal_bench_config.harbor.zero_exceptions=[NetworkError]"]))[0]


def test_the_schema_has_every_key_of_the_reference_recipe():
    path = ROOT.parent / "shared/data/recipes/56GPU_seqmean_arm0.yaml"
    if not path.exists():
        pytest.skip("the reference recipe is not beside the checkout")
    recipe = yaml.safe_load(path.read_text().replace("8e-6", "8.0e-6"))
    groups = {name: recipe[name] for name in ("trainer", "generator", "data")}
    config = Config.model_validate(groups | {"terminal_bench_config": recipe["terminal_bench"]})
    assert (config.learner_ranks, config.generator.num_inference_engines) == (8, 48)


def test_the_config_reference_is_current():
    from scripts.config_reference import PAGE, render

    assert PAGE.read_text() == render(), "run: .venv/bin/python scripts/config_reference.py"


@pytest.mark.parametrize("argument", ["--help", "--cfg", "trainer.sed=1"])
def test_help_and_config_checks_import_nothing_heavy(argument):
    code = "import sys; from entrypoints.main import main; main(sys.argv[1:]); print(sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", code, argument], text=True).splitlines()[-1]
    assert "'entrypoints.main'" in modules
    assert not [name for name in ("torch", "ray", "vllm", "harbor", "transformers") if f"'{name}'" in modules]
