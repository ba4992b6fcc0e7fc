"""Makes calls that may never return, such as reads of an input pipeline, and can leave them."""

import concurrent.futures
import contextlib
import functools
import queue
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from controller.support import threads
from controller.types import ShouldStop

_Result = TypeVar("_Result")
# Each item is a function and the future for its result. None ends the thread.
_CallQueue: TypeAlias = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]

_POLL_SECS = 0.25
PATIENCE_SECS = 5.0


class Abandoned(Exception):
    """The call is still running, and whatever comes of it is dropped."""


class AbandonableCaller:
    """Calls functions on a thread of its own, so that whoever waits for one can give up.

    While a method waits, it asks `give_up` a few times a second, and raises Abandoned if that
    returns True. An executor would not do, since its thread keeps the process from ending.
    """

    def __init__(self) -> None:
        self._calls: _CallQueue | None = None

    def call(self, function: Callable[[], _Result], give_up: ShouldStop) -> _Result:
        """Calls `function` on the thread, and returns its result."""
        return self.finish(self.start(function), give_up)

    def each(
        self, start: Callable[[], Iterator[_Result]], give_up: ShouldStop
    ) -> Generator[_Result, None, None]:
        """Yields the items of the iterator that `start` returns, reading each on the thread."""
        held = [start()]  # This is the only reference, so that the thread can drop it.
        try:
            while (item := self.call(lambda: next(held[0], None), give_up)) is not None:
                yield item
        finally:
            self.let_go(held.clear, give_up)

    def let_go(self, drop: Callable[[], None], give_up: ShouldStop = lambda: False) -> None:
        """Calls `drop` on the thread, and waits for it for at most PATIENCE_SECS.

        Dropping a pipeline waits for its read ahead, which may hang.
        """
        deadline = time.monotonic() + PATIENCE_SECS
        with contextlib.suppress(Abandoned):
            self.call(drop, lambda: give_up() or time.monotonic() > deadline)

    def start(self, function: Callable[[], _Result]) -> Future[_Result]:
        """Begins a call on the thread, and returns a future to pass to `finish`."""
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threads.start("input", functools.partial(_serve, self._calls))
            weakref.finalize(self, self._calls.put, None)
        future: Future[_Result] = Future()
        self._calls.put((function, future))
        return future

    def finish(self, future: Future[_Result], give_up: ShouldStop) -> _Result:
        """Waits for a call that `start` began, and returns its result."""
        try:
            self._wait(future, give_up)
        except KeyboardInterrupt:  # It would not have cut a TensorFlow call short either.
            self._wait(future, give_up)
            raise
        finally:
            if not future.done():  # The next call must not queue behind it.
                self._calls = None
        return future.result()

    def _wait(self, future: Future[_Result], give_up: ShouldStop) -> None:
        while not concurrent.futures.wait([future], _POLL_SECS).done:
            if give_up():
                raise Abandoned


def _serve(calls: _CallQueue) -> None:
    while call := calls.get():
        function, future = call
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        del (
            call,
            function,
            future,
        )  # Otherwise an idle thread would keep its AbandonableCaller alive.
