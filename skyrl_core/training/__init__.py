"""The one loop, and the processes that it drives."""
