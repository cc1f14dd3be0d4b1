"""Harbor terminal trials."""
