"""The learner's CUDA branch, on fake tensors."""

from skyrl_core.learner.learner import LearnerSettings
from skyrl_core.learner.sharding import ModelSettings
from tests.support.fake_cuda.learner import Case, episodes
from tests.support.fake_cuda.process import trace_all


def test_a_step_runs_the_flash_kernel_on_a_fake_gpu(tiny_qwen):
    settings = LearnerSettings(ModelSettings(str(tiny_qwen)), "cuda")
    trace = trace_all({"shards": Case(settings, [episodes(100, count=3, prompt=20)] * 2, ranks=2)})["shards"]
    assert trace.phases["step"].kernels["_varlen_attn_backward"] == 4
    assert trace.peak == trace.phases["step"].peak > trace.phases["load"].peak > 0
