"""Holding back Ctrl-C, SIGTERM and SIGHUP until the run can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from dinocli.errors import Stopped
from dinocli.launching import stop_signals


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None

    def receive(self, number: int, _: FrameType | None) -> None:
        # Schedulers repeat SIGTERM, so only a second Ctrl-C means "now".
        if self.signal == number == signal.SIGINT:
            raise Stopped(number, "Stopped at once. The same command resumes from the last checkpoint.")
        self.signal = number


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    request = StopRequest()
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request.receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
