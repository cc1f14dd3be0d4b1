"""The OpenAI-compatible endpoint that records sampled tokens."""
