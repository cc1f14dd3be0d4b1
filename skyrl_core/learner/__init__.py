"""The FSDP2 policy and its optimiser."""
