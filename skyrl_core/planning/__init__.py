"""Predicting a run before it takes any GPUs."""
