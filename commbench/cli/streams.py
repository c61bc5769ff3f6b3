"""Standard streams that never end a run, even if they are closed or their disk is full."""

import errno
import io
import os
import stat
import sys
from typing import Any


class _TolerantFile(io.FileIO):
    # Set if output was lost that someone still wanted.
    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A closed terminal gives EIO. From a disk, EIO means lost data.
            is_device = stat.S_ISCHR(os.fstat(self.fileno()).st_mode)
            if error.errno != errno.EPIPE and not (error.errno == errno.EIO and is_device):
                self.error = error
            return len(data)


class Streams:
    """Piping into `head`, or closing the terminal, affects neither a run nor its exit code."""

    def __init__(self) -> None:
        # Otherwise the next file to be opened would take the place of a closed stream.
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
        self._files = [_TolerantFile(number, "w", closefd=False) for number in (1, 2)]
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(
                io.BufferedWriter(file),
                stream.encoding if stream else None,
                errors="backslashreplace",
                line_buffering=True,
            )
            for file, stream in zip(self._files, (sys.stdout, sys.stderr), strict=True)
        )

    def lost_output(self) -> OSError | None:
        sys.stdout.flush()
        return self._files[0].error
