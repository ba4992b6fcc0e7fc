"""Reads a PyDataset's batches ahead and in order, on the threads or processes that it asks for."""

import collections
import concurrent.futures
import functools
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.context
import os
import signal
from collections.abc import Callable, Generator, Iterable

import keras

from controller.exact import python_draws
from controller.support import generators, threads
from controller.types import Batch, PyDataset

_log = logging.getLogger("epicycle")

# A forked worker finds its dataset here. Each process has a copy of its own.
_dataset_of_process: PyDataset = None
_code_of_process: python_draws.Code


class _Worker(multiprocessing.context.ForkProcess):
    """A process that ignores SIGTERM, and that its pool can still end when another has died."""

    def terminate(self) -> None:
        self.kill()


class _Forking(multiprocessing.context.ForkContext):
    Process = _Worker


class ReadAhead:
    """Gives a PyDataset's batches, each with the random generators seeded by its epoch and index.

    Threads share those generators. So a dataset that draws from them is read on one thread,
    unless it asks for processes.

    Attributes:
      code: The dataset, with the generators that it holds.
    """

    def __init__(self, dataset: PyDataset, seed: int) -> None:
        self.code = python_draws.Code(dataset)
        self._dataset = dataset
        self._seed = seed
        self._draws = False
        is_keras3 = isinstance(dataset, keras.utils.PyDataset)
        self._workers = dataset.workers if is_keras3 else 1
        self._uses_processes = is_keras3 and dataset.use_multiprocessing and self._workers > 0

    def read(self, epoch: int, index: int) -> Batch:
        """Returns one batch, which it reads on this thread."""
        batch, has_made_generators = self._read_once(epoch, index)
        # Only now can those be seeded, so the first batch is read again.
        return self.read(epoch, index) if has_made_generators else batch

    def _read_once(self, epoch: int, index: int) -> tuple[Batch, bool]:
        """Returns a batch, and whether the dataset has made generators for it and kept them."""
        with self.code.seeded(self._seed, epoch, index) as streams:
            if self._draws or self._workers <= 1:
                return self._dataset[index], self.code.note_call()
            before = self.code.outline()
            batch = self._dataset[index]
            self._draws = streams.has_drawn or self.code.outline() != before
            has_made_generators = self.code.note_call()
        if self._draws and not self._uses_processes:
            _log.info(
                "The PyDataset draws random numbers, so one thread reads it ahead, and a "
                "restart gets the same draws. With use_multiprocessing, all its workers do."
            )
        return batch, has_made_generators

    def each(self, epoch: int, indices: Iterable[int]) -> Generator[Batch, None, None]:
        """Yields these batches of an epoch. It reads nothing until the first is asked for."""
        remaining = iter(indices)
        if self._workers <= 1 and not self._uses_processes:
            for index in remaining:
                yield self.read(epoch, index)
            return
        for index in remaining:  # The first shows whether this epoch's batches are drawn.
            yield self.read(epoch, index)
            break
        executor, read = self._start_workers(epoch)
        queue: collections.deque[concurrent.futures.Future[Batch]] = collections.deque()
        depth = max(self._dataset.max_queue_size, self._workers)
        try:
            for index in remaining:
                queue.append(executor.submit(read, index))
                if len(queue) > depth:
                    yield queue.popleft().result()
            while queue:
                yield queue.popleft().result()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def _start_workers(
        self, epoch: int
    ) -> tuple[concurrent.futures.Executor, Callable[[int], Batch]]:
        """Returns an executor for one epoch, and the function by which it reads a batch."""
        if self._uses_processes:
            # They are forked anew for each epoch, so that they see what on_epoch_end has done.
            processes = concurrent.futures.ProcessPoolExecutor(
                self._workers,
                _Forking(),
                initializer=_begin_process,
                initargs=(self._dataset, self.code),
            )
            return processes, functools.partial(_read_in_process, self._seed, epoch)
        if self._draws:
            return threads.executor("batches"), functools.partial(self.read, epoch)
        return threads.executor("batches", self._workers), self._dataset.__getitem__


def _begin_process(dataset: PyDataset, code: python_draws.Code) -> None:
    """Readies a forked worker, which leaves all signals to the trainer and never outlives it."""
    global _dataset_of_process, _code_of_process
    _code_of_process = code
    _dataset_of_process = dataset
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    threads.start("parent", _end_with_parent)


def _end_with_parent() -> None:
    """Ends this process when the trainer's ends, since no signal would."""
    parent = multiprocessing.parent_process()
    assert parent
    multiprocessing.connection.wait([parent.sentinel])
    os._exit(0)


def _read_in_process(seed: int, epoch: int, index: int) -> Batch:
    generators.seed_for_good(seed, epoch, index)
    with _code_of_process.in_epoch(seed, epoch, index):
        return _dataset_of_process[index]
