"""Keeps the end of what a child process prints, for error messages."""

import contextlib
import os
import selectors
import threading

TAIL_BYTES = 4000


class OutputTail:
    """A pipe and not a file, so that a model that prints without end cannot fill the disk."""

    def __init__(self) -> None:
        self._read_fd, self._write_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        self._tail, self._lock, self._is_open = b"", threading.Lock(), True
        threading.Thread(target=self._follow, daemon=True).start()

    def fileno(self) -> int:
        """For the child to write to."""
        return self._write_fd

    def text(self) -> str:
        self._read()
        return self._tail.decode(errors="replace").strip()

    def close(self) -> None:
        os.close(self._write_fd)

    def _follow(self) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._read_fd, selectors.EVENT_READ)
            while self._is_open:
                selector.select()
                self._read()
        os.close(self._read_fd)

    def _read(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._is_open:
                data = os.read(self._read_fd, 1 << 20)
                self._tail, self._is_open = (self._tail + data)[-TAIL_BYTES:], bool(data)
