"""Recipe files, the shipped recipes, and `entrypoints.check`."""

import ast
import csv
import json
import re
from collections import defaultdict

import pytest
from omegaconf import OmegaConf

from entrypoints.check import main as check
from skyrl_core.checks.unused_keys import idle_keys
from skyrl_core.config import load as loading
from skyrl_core.config.base import flatten, is_under, leaves
from skyrl_core.config.declarations import settings_of
from skyrl_core.config.load import load_config
from skyrl_core.config.markers import Unsupported
from skyrl_core.config.recipe_file import read_recipe_file
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from tests.support.recipes import RECIPES, REFERENCE, needs_recipes, schema_key
from tests.support.settings_read import reads_of_the_program

RECIPE = """\
entrypoint: examples.terminal_bench.entrypoints.main_tbench
config_groups:
  terminal_bench_config: terminal_bench
terminal_bench:  # Zoë's → 日本語
  harbor:
    zero_exceptions:
    response_prefix: |
      {"é":
trainer:
  seed: 7
  run_name: données
  policy:
    optimizer_config:
      lr: 8e-6
"""


@pytest.fixture
def load(tmp_path):
    def run(content, *overrides):
        path = tmp_path / "my recipes (2)" / "é a=b.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config([*overrides, f"rl_config={path}"])

    return run


def test_defaults_then_the_file_then_the_command_line(load):
    defaults = leaves(Config())
    assert {key: value for key, value in leaves(load(RECIPE, "trainer.seed=8")).items() if value != defaults[key]} == {
        "trainer.seed": 8,
        "trainer.run_name": "données",
        "trainer.policy.optimizer_config.lr": 8e-6,
        "terminal_bench_config.harbor.response_prefix": '{"é":\n',
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_saved_on_windows(load, encoding):
    mark = "\ufeff" if encoding == "utf-16-be" else ""  # this codec writes none by itself
    assert load((mark + RECIPE.replace("\n", "\r\n")).encode(encoding)) == load(RECIPE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RECIPE + "  seed: 8\n", "trainer.seed is given twice, on lines 10 and 15"),
        (RECIPE + "trainer: {}\n", "trainer is given twice"),
        (RECIPE.replace("seed: 7", "seed: seven"), "trainer.seed='seven'"),
        (RECIPE.replace("seed: 7", "seed: {a: 1}"), "trainer.seed"),
        (RECIPE.replace("seed: 7", "logger: 7"), "trainer.logger=7"),
        (RECIPE.replace("seed: 7", "algorithm: 7"), "trainer.algorithm=7: this is a section"),
        (RECIPE.replace("seed: 7", "algorithm: [7]"), "trainer.algorithm needs keys"),
        (RECIPE.replace("seed: 7", "sead:"), "Did you mean trainer.seed?"),
        (RECIPE.replace("zero_exceptions:", "zero_exceptions: OneError"), " terminal_bench.harbor.zero_exceptions="),
        (RECIPE.replace("zero_exceptions:", "zero_exceptions: {a: 1}"), " terminal_bench.harbor.zero_exceptions"),
        (RECIPE.replace("main_tbench", "main_distil"), "main_distil is not supported"),
        (RECIPE.replace(": terminal_bench\n", ": other\n"), "config_groups"),
        (RECIPE.replace("  seed", "\tseed"), "line 10"),
        (RECIPE.encode("cp1252", "replace"), "line 4: this is not UTF-8"),
        ("", "is not a recipe"),
        ("a: &a [*a, *a]", "more than 20000 values"),
        pytest.param("#" * 2**21, "1 MiB", id="huge"),
    ],
)
def test_mistakes_name_the_file_and_the_key(load, content, cause):
    with pytest.raises(UserError) as error:
        load(content)
    assert cause in str(error.value) and "é a=b.yaml" in str(error.value)
    assert len(str(error.value).splitlines()) == 1


def test_a_file_refers_to_its_own_section_by_its_own_name(load):
    assert load(RECIPE.replace("seed: 7", "seed: ${terminal_bench.harbor.max_episodes}")).trainer.seed == 16


def test_a_mistake_on_the_command_line_is_not_blamed_on_the_file(load):
    with pytest.raises(UserError, match=r"^trainer\.seed='x'"):
        load(RECIPE, "trainer.seed=x")
    with pytest.raises(UserError, match=r"nowhere\.yaml cannot be read"):
        load_config(["rl_config=nowhere.yaml"])


@pytest.mark.parametrize(
    ("name", "total"), [("56gpu", "8 + 48 = 56 GPUs, on 14"), ("8gpu", "4 + 4 = 8 GPUs"), ("1gpu", "1 GPU, shared")]
)
def test_the_shipped_recipes_pass_the_check(capsys, name, total):
    assert check([f"+recipe=terminal_bench_{name}"]) == 0
    assert f"Total: {total}" in capsys.readouterr().out


@needs_recipes
def test_the_shipped_recipe_has_the_reference_values():
    """It differs only in what would publish a user's work, and in filling its micro-batches."""
    private = ["trainer.hf_hub_private=true", "terminal_bench_config.trace_upload.repo_org=null"]
    reference = load_config([f"rl_config={REFERENCE}", *private, "trainer.micro_train_batch_size_per_gpu=null"])
    assert leaves(load_config(["+recipe=terminal_bench_56gpu"])) == leaves(reference)


@needs_recipes
@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_the_flattened_command_line(plus):
    flat = flatten(OmegaConf.to_container(OmegaConf.load(REFERENCE)), keep_empty=True)
    settings = {schema_key(key): value for key, value in flat.items() if not key.startswith(("entry", "config_groups"))}
    overrides = [f"{plus}{key}={json.dumps(value)}" for key, value in settings.items() if value is not None]
    config = load_config(["+terminal_bench_config=terminal_bench", *overrides])
    assert leaves(config) == leaves(load_config([f"rl_config={REFERENCE}"]))


@needs_recipes
def test_the_check_explains_the_reference(capsys):
    assert check(["check.level=config", f"rl_config={REFERENCE}"]) == 0
    report = capsys.readouterr().out
    for expected in (
        "8 + 48 = 56 GPUs, on 14 node(s)",
        "2 replica(s) x 4 shard(s)",
        "32000 + 4096, exceeds max_model_len=32768",
        "338 groups x 8 trials = 2704 may be open, against n_concurrent_trials=675",
        "defines VerifierRuntimeError",
        "the clip is idle",
        "generator.batched",
        "Master weights",
    ):
        assert expected in report


@needs_recipes
@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_whole_family(capsys, path):
    status, output = check([f"rl_config={path}"]), capsys.readouterr()
    assert status == 0 and f"= {path.name.partition('GPU')[0]} GPUs" in output.out
    assert ("This is not Megatron" in output.out) == ("megatron" in path.name)


def other_keys():
    """Yields each key that the original stack's other recipes set, once for each of its common values."""
    with (RECIPES / "other_keys.tsv").open() as table:
        rows = list(csv.reader(table, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]
    for key, _, common in rows:
        for text in ast.literal_eval(common):
            plain = re.fullmatch(r"[\d.]+|True|False|None|\[.*\]", text)
            yield key, ast.literal_eval(text) if plain else text


def recipe_with(key, value):
    companions = {"rope_type": "yarn", "factor": 4.0} if "rope_scaling" in key else {}
    *sections, last = key.split(".")
    nested = companions | {last: value}
    for name in reversed(sections):
        nested = {name: nested}
    return json.dumps(nested)


@needs_recipes
def test_hydra_hands_on_every_other_key_as_it_is(tmp_path):
    values = OmegaConf.merge(*(json.loads(recipe_with(key, value)) for key, value in other_keys()))
    OmegaConf.save(values, tmp_path / "all.yaml")
    file = read_recipe_file(str(tmp_path / "all.yaml"))
    assert flatten(loading._compose([], file, "quickstart")).items() >= flatten(file.values).items()


@needs_recipes
def test_every_other_key_acts_is_reported_or_is_refused(load, monkeypatch):
    # Hydra would take most of the time, and the test above shows that it only adds the defaults.
    monkeypatch.setattr(loading, "_compose", lambda arguments, file, default_recipe: file.values)
    reads = reads_of_the_program()
    # At their default, these say that a feature which we lack is off.
    off_unless_changed = {setting.key for setting in settings_of(Config()) if setting.markers(Unsupported)}
    outcomes = defaultdict(set)
    for written, value in other_keys():
        key = schema_key(written)
        try:
            config = load(recipe_with(written, value))
        except UserError as error:
            assert "Unknown key" not in str(error)
            named = re.findall(r"[\w.]+\w", str(error).partition("Did you mean")[0])
            assert any(is_under(key, schema_key(name)) and "." in name for name in named), key
            outcomes["refused"].add(key)
            continue
        if any(is_under(key, idle) for keys in idle_keys(config).values() for idle in keys):
            outcomes["reported"].add(key)
        else:
            assert reads.includes(key) or key in off_unless_changed, f"nothing reads {key}"
            outcomes["acts"].add(key)
    assert outcomes.keys() == {"refused", "reported", "acts"}
    assert len(set.union(*outcomes.values())) == len({key for key, _ in other_keys()}) > 100
