"""Standard streams that keep working after their reader exits."""

import errno
import io
import os
import stat
import sys
from typing import Any


class _PipeTolerantFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A closed terminal gives EIO. From a disk, EIO means lost data.
            is_device = stat.S_ISCHR(os.fstat(self.fileno()).st_mode)
            if error.errno != errno.EPIPE and not (error.errno == errno.EIO and is_device):
                raise
            return len(data)


def ignore_closed_readers() -> None:
    """Piping into `head`, or closing the terminal, affects neither a run nor its exit code."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_PipeTolerantFile(stream.fileno(), "w", closefd=False)),
            stream.encoding,
            errors="backslashreplace",
            line_buffering=True,
        )
        for stream in (sys.stdout, sys.stderr)
    )
