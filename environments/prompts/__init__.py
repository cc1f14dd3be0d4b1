"""Tasks that are rows of a table: a prompt, and perhaps its answer."""
