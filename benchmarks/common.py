"""Runs launch.py and reads what it wrote."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def command(gin_file, model_dir, *bindings):
    flags = [f"--gin_file={gin_file}", f"--model_dir={model_dir}"]
    flags += [f"--gin_bindings={binding}" for binding in bindings]
    return [sys.executable, str(ROOT / "launch.py"), *flags]


def launch(gin_file, model_dir, *bindings):
    subprocess.run(command(gin_file, model_dir, *bindings), check=True, stdout=subprocess.DEVNULL)


def worker_environments(count):
    with contextlib.ExitStack() as held:
        doors = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": ["{}:{}".format(*door.getsockname()) for door in doors]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(count))
    return [os.environ | {"TF_CONFIG": json.dumps(config)} for config in configs]


def rows(model_dir, split):
    path = Path(model_dir, split, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def launches_of(model_dir):
    return json.loads(Path(model_dir, "run.json").read_text())["launches"]
