"""Reading a PyDataset's batches ahead in processes."""

import concurrent.futures
import multiprocessing
import multiprocessing.connection
import os
import signal
import time

import keras
import pytest

from controller.engine.inputs.read_ahead import ReadAhead


class Dying(keras.utils.PyDataset):
    """Has one worker stuck in a batch while the other is killed, as for want of memory."""

    def __getitem__(self, index):
        if index == 1:
            time.sleep(60)
        if index == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return index


def test_the_death_of_one_worker_ends_the_others():
    others = set(multiprocessing.active_children())
    batches = ReadAhead(Dying(workers=2, use_multiprocessing=True), seed=0).each(0, range(3))
    with pytest.raises(concurrent.futures.BrokenExecutor):
        list(batches)
    for worker in set(multiprocessing.active_children()) - others:
        try:
            assert multiprocessing.connection.wait([worker.sentinel], timeout=10)
        finally:
            worker.kill()
