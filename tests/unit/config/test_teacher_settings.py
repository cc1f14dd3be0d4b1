"""The settings of teachers and of advantages for tokens, and the GPUs that they ask for."""

from dataclasses import replace

import pytest

from skyrl_core.checks.unused_keys import idle_keys
from skyrl_core.config.distillation import teacher_terms, teachers_of
from skyrl_core.config.load import load_config
from skyrl_core.config.resolved import dump_resolved
from skyrl_core.config.sources import sources_of
from skyrl_core.errors import UserError
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.layout import Node, describe_layout, plan_layout
from skyrl_core.placement.roles import evaluation_roles, training_roles
from skyrl_core.trajectory import TeacherTerm
from tests.support.configs import quick_config
from tests.support.recipes import RECIPES, needs_recipes

ALGORITHM = "trainer.algorithm"
TEACHER = "teacher.model_path=org/big"
REPLACE = f"{ALGORITHM}.distillation.reward_mode=replace"


def idle(config):
    return {key for keys in idle_keys(config).values() for key in keys}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([REPLACE], "needs teacher.model_path or teacher.url"),
        ([REPLACE, TEACHER, "data.train_data=[{name:a},{name:b,settings:{teacher:{model_path:null}}}]"], "Source b: "),
        ([REPLACE, TEACHER, f"{ALGORITHM}.distillation.coefficient=0"], "nothing to learn from"),
        ([REPLACE, TEACHER, f"{ALGORITHM}.advantage_estimator=gae"], "no reward to whiten"),
        ([TEACHER, "generator.n_samples_per_prompt=1"], "every advantage would be zero"),
        ([f"{ALGORITHM}.advantage_estimator=no_op"], "reward_mode=replace uses a teacher alone"),
        (["teacher={url:'http://127.0.0.1:1',num_inference_engines:1}"], "cannot act: teacher.url names a server"),
        (["teacher.url=127.0.0.1"], "teacher.url='127.0.0.1': String should match"),
        ([TEACHER, "teacher.engine_init_kwargs.quantisation=awq"], "not an argument.*quantization"),
        ([TEACHER, "teacher.engine_init_kwargs.logprobs_mode=raw_logits"], "logprobs_mode cannot be set"),
        ([TEACHER, "teacher.fsdp_config.fsdp_size=0"], "teacher.fsdp_config.fsdp_size=0"),
        ([f"{ALGORITHM}={{token_estimator:mine.f,advantage_estimator:gae}}"], "cannot follow advantage_estimator=gae"),
        ([f"{ALGORITHM}.token_estimator=mine"], "must be written as module:function"),
        (
            [
                f"{ALGORITHM}.use_kl_loss=true",
                "trainer.placement={colocate_policy_ref:false,ref_num_gpus_per_node:3}",
                "trainer.ref.fsdp_config.fsdp_size=2",
            ],
            "trainer.ref.fsdp_config.fsdp_size=2 must .*divide the 3 ranks",
        ),
    ],
)
def test_what_cannot_teach_is_refused(overrides, cause):
    with pytest.raises(UserError, match=cause):
        quick_config(overrides)


def test_sources_with_equal_settings_share_a_teacher():
    own = "{teacher:{model_path:org/other}}"
    weaker = "{trainer:{algorithm:{distillation:{coefficient:0.5,reward_mode:add}}}}"
    train = f"data.train_data=[{{name:a}},{{name:b,settings:{own}}},{{name:c,settings:{weaker}}}]"
    config = quick_config([TEACHER, REPLACE, "teacher.num_inference_engines=2", train, "data.val_data=[{name:d}]"])
    assert teacher_terms(config) == {
        "a": TeacherTerm("a", 1.0, replaces_reward=True),
        "b": TeacherTerm("b", 1.0, replaces_reward=True),
        "c": TeacherTerm("a", 0.5),
    }
    assert training_roles(config).scorer_gpus == 4 and evaluation_roles(config).scorer_gpus == 0


def test_the_keys_of_another_place_are_reported_and_the_key_is_a_secret():
    given = ["teacher.api_key=hunter2hunter2", "teacher.enforce_eager=true", "teacher.fsdp_config.fsdp_size=1"]
    keys = [each.partition("=")[0] for each in given]
    places = [["teacher.url=http://127.0.0.1:1"], [TEACHER, "teacher.num_inference_engines=1"], [TEACHER]]
    for acting, place in zip(keys, places, strict=True):
        config = quick_config([*given, *place])
        assert set(keys) - idle(config) == {acting}
        assert "hunter2" not in dump_resolved(config)[0]


def test_the_runs_key_goes_to_no_other_server():
    other_server = "{name:b,settings:{teacher:{url:'http://127.0.0.1:2'}}}"
    sources = f"[{{name:a}},{other_server},{{name:c,settings:{{teacher:{{model_path:x}}}}}}]"
    config = quick_config(["teacher={url:'http://127.0.0.1:1',api_key:mine}", f"data.train_data={sources}"])
    assert [teacher.api_key for teacher in teachers_of(config).values()] == ["mine", None, "mine"]


def test_a_source_without_a_model_is_not_taught_by_the_runs_server():
    entries = "{name:taught,path:a},{name:plain,path:b,settings:{teacher.model_path:null}}"
    config = load_config(["teacher.url='http://127.0.0.1:1/v1'", f"data.train_data=[{entries}]"])
    assert [source.config.teacher.place for source in sources_of(config)] == ["server", None]


def test_teachers_and_a_reference_need_room_on_single_nodes():
    config = quick_config(
        [
            "teacher={model_path:org/big,num_inference_engines:1,inference_engine_tensor_parallel_size:4}",
            f"{ALGORITHM}.use_kl_loss=true",
            "trainer.placement={colocate_policy_ref:false,ref_num_gpus_per_node:2}",
        ]
    )
    model = ModelSource("", 10**6, 1024, 64, [0], "")
    assert describe_layout(config)[-1] == "Total: 1 + 1 + 6 = 8 GPUs, on 2 node(s) of 4"
    assert plan_layout(config, [Node(8, 4, 2**36)] * 2, model).roles.scorer_blocks == [4, 2]
    for nodes in ([Node(8, 3, 2**36)] * 4, [Node(8, 1, 2**36)]):
        with pytest.raises(UserError, match=r"colocate_policy_ref=false and teacher\.num_inference_engines"):
            plan_layout(config, nodes, model)


def test_a_teacher_on_the_ranks_needs_their_memory():
    policy = ModelSource("", 10**6, 1024, 64, [0], "")
    model = replace(policy, teachers={"default": replace(policy, parameters=10 * 2**30)})
    nodes = [Node(8, 2, 2**36, gpu_sizes=(2**34,))]
    with pytest.raises(UserError, match=r"20\.0 GiB for weights"):
        plan_layout(quick_config([TEACHER]), nodes, model)
    plan_layout(quick_config([TEACHER, "teacher.fsdp_config.cpu_offload=true"]), nodes, model)


@needs_recipes
def test_the_distillation_recipe_trains_on_its_teacher_alone():
    config = load_config([f"rl_config={RECIPES / 'current/28GPU_distill_glm46.yaml'}"])
    assert teacher_terms(config) == {"default": TeacherTerm("default", 1.0, replaces_reward=True)}
    assert describe_layout(config)[-1] == "Total: 8 + 16 + 4 = 28 GPUs, on 7 node(s) of 4"
    assert {key for key in idle(config) if key.startswith("teacher")} == {"teacher.top_k_logprobs"}


@needs_recipes
def test_the_recipe_with_a_budget_for_reasoning_has_it():
    config = load_config([f"rl_config={RECIPES / 'current/56GPU_seqnorm_tis_stageD_thinkbudget.yaml'}"])
    algorithm = config.trainer.algorithm
    assert (algorithm.advantage_estimator, algorithm.think_token_weight, algorithm.think_token_cost) == (
        "rloo_n",
        0.3,
        1e-4,
    )
    assert not [key for key in idle(config) if "think_" in key]
