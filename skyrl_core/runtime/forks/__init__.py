"""Starts the actors of a job on CPUs as forks of one process, which has imported their libraries once for all.

Ray and vLLM run a launcher in place of Python. It hands its command to the server, and stands for the fork until that
ends. Whenever the server cannot help, the launcher runs Python itself.
"""

SWITCH = "SKYRL_CORE_FORK_ACTORS"
"""With 0 in this variable, every actor imports its libraries itself."""
