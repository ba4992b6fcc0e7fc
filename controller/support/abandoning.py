"""Makes calls that may never return, such as reads of an input pipeline, without being held."""

import concurrent.futures
import contextlib
import functools
import queue
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from controller.support import threads

_Result = TypeVar("_Result")
_POLL_SECS = 0.25
PATIENCE_SECS = 5.0


class Abandoned(Exception):
    """The call is still running, and whatever comes of it is dropped."""


class Caller:
    """Calls on a thread of its own. An executor's thread would keep the process from ending."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] | None = None

    def call(self, function: Callable[[], _Result], give_up: Callable[[], bool]) -> _Result:
        """Asks `give_up` a few times a second, and raises Abandoned if it says so."""
        return self.finish(self.start(function), give_up)

    def each(
        self, start: Callable[[], Iterator[_Result]], give_up: Callable[[], bool]
    ) -> Generator[_Result, None, None]:
        """Reads an iterator on the thread, and lets go of it there."""
        held = [start()]
        try:
            while (item := self.call(lambda: next(held[0], None), give_up)) is not None:
                yield item
        finally:
            self.let_go(held.clear, give_up)

    def let_go(self, drop: Callable[[], None], give_up: Callable[[], bool] = bool) -> None:
        """Dropping a pipeline waits for its read ahead. This waits for that, but not for long."""
        deadline = time.monotonic() + PATIENCE_SECS
        with contextlib.suppress(Abandoned):
            self.call(drop, lambda: give_up() or time.monotonic() > deadline)

    def start(self, function: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threads.start("input", functools.partial(_serve, self._calls))
            weakref.finalize(self, self._calls.put, None)
        future: concurrent.futures.Future[_Result] = concurrent.futures.Future()
        self._calls.put((function, future))
        return future

    def finish(
        self, future: concurrent.futures.Future[_Result], give_up: Callable[[], bool]
    ) -> _Result:
        try:
            self._wait(future, give_up)
        except KeyboardInterrupt:  # It would not have cut a TensorFlow call short either.
            self._wait(future, give_up)
            raise
        finally:
            if not future.done():  # The next call must not queue behind it.
                self._calls = None
        return future.result()

    def _wait(self, future: concurrent.futures.Future[Any], give_up: Callable[[], bool]) -> None:
        while not concurrent.futures.wait([future], _POLL_SECS).done:
            if give_up():
                raise Abandoned


def _serve(calls: "queue.SimpleQueue[Any]") -> None:
    while call := calls.get():
        function, future = call
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        del call, function, future  # Or an idle thread would keep its Caller alive.
