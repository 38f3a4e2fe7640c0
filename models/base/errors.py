"""The errors that users see. Anything else that escapes is a bug."""


class MeshplanError(Exception):
    """A failure with a message that is complete without a traceback."""


class InputError(MeshplanError, ValueError):
    """Bad input: what is wrong, where, and how to mend it."""

    def __init__(self, problem: str, *, field: str | None = None, file: str | None = None, fix: str | None = None):
        super().__init__(problem)
        self.problem = problem
        self.field = field
        self.file = file
        self.fix = fix

    def __str__(self) -> str:
        message = ": ".join(part for part in (self.file, self.field, self.problem) if part)
        return f"{message.rstrip('.')}. {self.fix}" if self.fix else message
