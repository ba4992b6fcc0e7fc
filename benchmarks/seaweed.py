"""A SeaweedFS server on loopback, as a real S3-compatible store. Its `weed` must be on PATH."""

import contextlib
import json
import os
import socket
import subprocess
import time
from pathlib import Path

BUCKET = "runs"
SERVICES = ("master", "volume", "filer", "s3")


class Seaweed:
    """Keeps its data in `folder`, so it can be stopped and started again."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir()
        identity = {
            "name": "benchmark",
            "credentials": [{"accessKey": "key", "secretKey": "secret"}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(flags, free_ports(len(flags)), strict=True))
        self.port = self._ports["s3.port"]
        os.environ.update(
            AWS_ACCESS_KEY_ID="key",
            AWS_SECRET_ACCESS_KEY="secret",
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{self.port}",
            AWS_EC2_METADATA_DISABLED="true",
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Returns once the store takes a write."""
        flags = ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-volume.preStopSeconds=0"]
        flags += ["-master.volumeSizeLimitMB=512", "-volume.max=40", "-master.electionTimeout=1s"]
        flags += [f"-{flag}={port}" for flag, port in self._ports.items()]
        with open(self._folder / "log", "a") as log:
            self._process = subprocess.Popen(
                ["weed", "server", *flags], cwd=self._folder, stdout=log, stderr=log
            )
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError

        self.client = boto3.client("s3")
        deadline = time.monotonic() + 120
        while True:
            try:
                if not self.client.list_buckets().get("Buckets"):
                    self.client.create_bucket(Bucket=BUCKET)
                self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
                return
            except (BotoCoreError, ClientError):
                if time.monotonic() > deadline or self._process.poll() is not None:
                    raise
                time.sleep(0.5)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [found["Key"] for page in pages for found in page.get("Contents", [])]

    def download(self, prefix, folder):
        """Copies a run to a folder with boto3, and so without Epicycle's own client."""
        for key in self.keys(f"{prefix}/"):
            if not key.endswith("/"):
                path = Path(folder, key.removeprefix(f"{prefix}/"))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read())
        return folder


def free_ports(count):
    with contextlib.ExitStack() as held:
        doors = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [door.getsockname()[1] for door in doors]
