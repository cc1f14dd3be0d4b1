"""Running environments, and judging how their episodes ended."""
