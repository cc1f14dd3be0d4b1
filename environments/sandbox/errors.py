"""The two ways a sandbox fails. They are unrelated classes, because error treatment covers subclasses."""


class SandboxError(Exception):
    """A fault of the sandbox itself, such as a failed start or an unsupported task. Never the model's fault."""


class SandboxKilledError(Exception):
    """The commands inside broke the sandbox, or passed a limit after which it cannot go on."""
