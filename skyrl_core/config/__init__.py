"""One strict, typed schema, composed by Hydra."""
