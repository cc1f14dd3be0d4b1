"""A server for the Tinker API, on the learner and the engines of a training run. Start reading at `job.py`."""
