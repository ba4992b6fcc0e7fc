"""Compares training in a bucket whose every request is 100 ms late with training on a disk."""

import argparse
import contextlib
import os
import re
import socket
import statistics
import tempfile
import threading
import time

from common import ROOT, launch, launches_of, rows
from seaweed import BUCKET, Seaweed

DELAY_SECS = 0.1
REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S* HTTP/1")


class SlowProxy:
    """Passes connections on to a port, and holds each request back. It notes when they came."""

    def __init__(self, port):
        self.times = []
        self._port = port
        self._door = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._door.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            client, _ = self._door.accept()
            server = socket.create_connection(("127.0.0.1", self._port))
            for ends in ((client, server), (server, client)):
                threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        with contextlib.suppress(OSError), target:  # Either end may hang up.
            while content := source.recv(1 << 20):
                if REQUEST.match(content):
                    self.times.append(time.time())
                    time.sleep(DELAY_SECS)
                target.sendall(content)


def timed(model_dir, steps):
    """Trains digits, and returns how long the whole launch took."""
    began = time.monotonic()
    launch(
        ROOT / "gin/digits.gin",
        model_dir,
        f"Experiment.train_steps = {steps}",
        f"CheckpointHook.every_steps = {steps // 20}",
        f"EvalHook.every_steps = {steps // 20}",
        f"SummaryHook.every_steps = {steps // 200}",
    )
    return time.monotonic() - began


def training_span(folder):
    """Returns when the first and the last summary were written."""
    times = [row["time"] for row in rows(folder, "train")]
    return times[0], times[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Seaweed(f"{folder}/store") as store:
        proxy = SlowProxy(store.port)
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        ratios, extra_secs = [], []
        for number in range(options.rounds):
            on_disk = f"{folder}/disk-{number}"
            disk_secs = timed(on_disk, options.steps)
            bucket_secs = timed(f"s3://{BUCKET}/{number}", options.steps)
            copy = store.download(str(number), f"{folder}/copy-{number}")
            assert launches_of(copy)[-1]["last_step"] == options.steps
            disk_first, disk_last = training_span(on_disk)
            first, last = training_span(copy)
            ratios.append((disk_last - disk_first) / (last - first))
            extra_secs.append(bucket_secs - disk_secs)
            quarter = (last - first) / 4
            starts = [first + index * quarter for index in range(4)]
            counts = [sum(0 <= at - start < quarter for at in proxy.times) for start in starts]
            print(
                f"{last - first:.1f} s of training at {ratios[-1]:.3f} of the disk's speed. "
                f"Requests in each quarter: {counts}.",
                flush=True,
            )
    print(
        f"The median speed is {statistics.median(ratios):.3f} of the disk's, and a launch takes "
        f"{statistics.median(extra_secs):.1f} s longer."
    )


if __name__ == "__main__":
    main()
