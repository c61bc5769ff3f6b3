"""Waits for lines of JSON on sockets and for stop signals. Nothing else in the parent blocks."""

import contextlib
import selectors
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

# How soon a partial write is retried.
RETRY_S = 0.005
SHUTDOWN_S = 0.5


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.unread = bytearray()
        self.unsent = bytearray()

    def flush(self) -> None:
        try:
            del self.unsent[: self.connection.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # The reading side reports a peer that is gone.
            self.unsent.clear()

    def read(self) -> list[bytes] | None:
        """The complete lines that have arrived, or None once the other side has closed."""
        try:
            data = self.connection.recv(1 << 20)
        except BlockingIOError:
            return []
        except OSError:
            return None
        if not data:
            return None
        self.unread += data
        if b"\n" not in data:
            return []
        *lines, self.unread = self.unread.split(b"\n")
        return list(map(bytes, lines))


class EventLoop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._backlog: set[Channel] = set()
        self._wakeup_reader, self._wakeup_fd = socket.socketpair()
        self._wakeup_fd.setblocking(False)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        # The names of the signals that have been received and not yet handled.
        self.signals: list[str] = []

    def register(self, connection: socket.socket) -> Channel:
        channel = Channel(connection)
        self._selector.register(connection, selectors.EVENT_READ, channel)
        return channel

    def unregister(self, channel: Channel) -> None:
        self._backlog.discard(channel)
        if channel.connection.fileno() >= 0:
            self._selector.unregister(channel.connection)
            channel.connection.close()

    def send(self, channel: Channel, line: bytes) -> None:
        channel.unsent += line + b"\n"
        channel.flush()
        if channel.unsent:
            self._backlog.add(channel)

    def wait(self, seconds: float) -> list[tuple[Channel, bytes | None]]:
        """The first lines that arrive within that time. None means that a channel has closed."""
        arrived: list[tuple[Channel, bytes | None]] = []
        self._flush()
        select = self._selector.select
        # If this process was stopped during the wait, select returns nothing, so poll once more.
        for key, _ in select(min(seconds, RETRY_S) if self._backlog else seconds) or select(0):
            if (channel := key.data) is None:
                self._wakeup_reader.recv(4096)
            elif (lines := channel.read()) is None:
                self.unregister(channel)
                arrived.append((channel, None))
            else:
                arrived += [(channel, line) for line in lines]
        return arrived

    def shut_down(self) -> None:
        """Waits briefly for the peers: closing with unread data would drop our last messages."""
        deadline = time.monotonic() + SHUTDOWN_S
        while (channels := self._channels()) and (left_s := deadline - time.monotonic()) > 0:
            for channel in channels - self._backlog:
                with contextlib.suppress(OSError):
                    channel.connection.shutdown(socket.SHUT_WR)
            self.wait(left_s)
        for channel in channels:
            self.unregister(channel)

    def close(self) -> None:
        self.shut_down()
        for resource in (self._selector, self._wakeup_reader, self._wakeup_fd):
            resource.close()

    def _channels(self) -> set[Channel]:
        return {key.data for key in self._selector.get_map().values() if key.data}

    def _flush(self) -> None:
        for channel in self._backlog:
            channel.flush()
        self._backlog = {channel for channel in self._backlog if channel.unsent}

    @contextlib.contextmanager
    def queuing_signals(self) -> Iterator[None]:
        """Queues the signals that would raise KeyboardInterrupt, so that none interrupts a save."""
        interrupts = 0

        def queue(number: int, frame: Any) -> None:
            nonlocal interrupts
            interrupts += number == signal.SIGINT
            if interrupts > 2:
                raise KeyboardInterrupt
            self.signals.append(signal.Signals(number).name)
            with contextlib.suppress(OSError):
                self._wakeup_fd.send(b"!")

        taken = [
            stop
            for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(stop) is signal.default_int_handler
            and threading.current_thread() is threading.main_thread()
        ]
        for stop in taken:
            signal.signal(stop, queue)
        try:
            yield
        finally:
            for stop in taken:
                signal.signal(stop, signal.default_int_handler)
        if self.signals:
            raise KeyboardInterrupt
