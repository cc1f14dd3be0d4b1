"""NeMo Gym's rows, played by Gym's own servers. We speak to them over HTTP, and import nothing of Gym."""
