"""A job's standard output, which may lose its reader: a terminal is closed, or `tee` gets the job's stop signal too."""

import errno
import io
import os
import sys


class Output(io.TextIOBase):
    """Writes to standard output, and drops what cannot be written. The run's log files have every line."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def write(self, text: str) -> int:
        """Writes the text at once, if that is possible."""
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                self._silence()
        return len(text)

    def isatty(self) -> bool:
        """Says whether the output is a terminal."""
        return self._stream.isatty()

    def _silence(self) -> None:
        """Discards all that would go to the same reader, since Python exits with 120 if its last flush fails."""
        ours = self._stream.fileno()
        unread = [descriptor for descriptor in (1, 2) if os.path.sameopenfile(descriptor, ours)]
        with open(os.devnull, "wb") as nowhere:
            for descriptor in unread:
                os.dup2(nowhere.fileno(), descriptor)
