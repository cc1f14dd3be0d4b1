"""Admission and batching, as a pure state machine."""
