"""Fully asynchronous reinforcement learning for language-model agents."""
