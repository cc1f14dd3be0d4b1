"""The ways by which weights reach an engine."""

BACKEND_NAMES = {"nccl": "nccl", "gloo": "gloo", "ipc": "skyrl_core_ipc"}
"""The name under which vLLM knows each transport's receiver."""
