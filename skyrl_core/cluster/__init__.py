"""Runs a config on SLURM or Kubernetes."""
