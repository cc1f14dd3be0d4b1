"""Conversations as data for supervised fine-tuning."""
