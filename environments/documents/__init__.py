"""Document work in the task format of Harvey's Legal Agent Benchmark (LAB)."""
