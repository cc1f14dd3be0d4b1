"""Episodes in which the policy calls typed Python functions."""
