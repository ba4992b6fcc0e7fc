"""An S3 server on loopback that can be slow, fail, or stand in for Google's store."""

import contextlib
import dataclasses
import io
import logging
import os
import threading
import time
import uuid
from pathlib import Path

from controller.support.storage import client, lease, uploader

KEY = "test-key"
# moto refuses a request that has no signature, and checks none.
SIGNED = f"AWS4-HMAC-SHA256 Credential={KEY}/20250101/us-east-1/s3/aws4_request"


@dataclasses.dataclass(frozen=True)
class Request:
    method: str
    key: str
    time: float


class ObjectStore:
    """Wraps moto's server, and answers one request at a time so that conditions are atomic.

    Attributes:
      fails: Takes a Request, and returns None or the status to answer with in place of serving it.
      loses_answer: Takes a Request, and returns whether to serve it and yet answer with a failure.
      states: If it is a list, it gets the bucket's objects after each write or deletion.
    """

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = create_backend_app("s3")
        self._one_at_a_time = threading.RLock()
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"

    def new_bucket(self, monkeypatch):
        self.name = f"b{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}"
        self.requests = []
        self.fails = lambda request: None
        self.loses_answer = lambda request: False
        self.ignores_conditions = False
        self.states = None
        self._app.test_client().put(f"/{self.name}")
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "STORAGE_EMULATOR_HOST": self.endpoint,
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        be_impatient(monkeypatch.setattr)
        return self

    def objects(self):
        """Returns the content of each object by its key, straight from the server's memory."""
        from moto.s3.models import s3_backends

        with self._one_at_a_time:
            (backend,) = s3_backends["123456789012"].values()
            keys = backend.buckets[self.name].keys
            return {key: keys[key].value for key in list(keys)}

    def save_to(self, folder, prefix="run"):
        """Copies a run to a folder, as `aws s3 sync` would."""
        for key, content in self.objects().items():
            if key.startswith(f"{prefix}/"):
                path = Path(folder, key.removeprefix(f"{prefix}/"))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return folder

    def fill_from(self, folder, prefix="run"):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def put(self, key, content):
        with self._one_at_a_time:
            headers = {"Authorization": SIGNED}
            answer = self._app.test_client().put(
                f"/{self.name}/{key}", data=content, headers=headers
            )
            assert answer.status_code == 200

    def _answer(self, environ, start_response):
        from werkzeug.wrappers import Request as Http
        from werkzeug.wrappers import Response

        body = Http(environ).get_data()
        environ["wsgi.input"] = io.BytesIO(body)
        key = environ["PATH_INFO"].lstrip("/").partition("/")[2]
        request = Request(environ["REQUEST_METHOD"], key, time.monotonic())
        authorization = environ.get("HTTP_AUTHORIZATION", "")
        environ["HTTP_AUTHORIZATION"] = SIGNED
        is_google = authorization.startswith("Bearer")
        status = self.fails(request) if is_google or KEY in authorization else 403
        if status:
            return Response("", status)(environ, start_response)
        with self._one_at_a_time:
            self.requests.append(request)
            if is_google:
                _conditions_as_on_s3(environ)
            if self.ignores_conditions:
                environ.pop("HTTP_IF_MATCH", None)
                environ.pop("HTTP_IF_NONE_MATCH", None)
            response = Response.from_app(self._app, environ, buffered=True)
            if self.states is not None and request.method in ("PUT", "POST", "DELETE"):
                self.states.append(self.objects())
        if is_google and "ETag" in response.headers:
            response.headers["x-goog-generation"] = response.headers["ETag"].strip('"')
        if self.loses_answer(request):
            response = Response("", 503)
        return response(environ, start_response)


def _conditions_as_on_s3(environ):
    """Google's XML API is much like S3's, but a write's condition is on a generation."""
    if environ["REQUEST_METHOD"] == "PUT":
        environ.pop("HTTP_IF_MATCH", None)
    generation = environ.get("HTTP_X_GOOG_IF_GENERATION_MATCH")
    if generation == "0":
        environ["HTTP_IF_NONE_MATCH"] = "*"
    elif generation:
        environ["HTTP_IF_MATCH"] = f'"{generation}"'


def be_impatient(set_attribute=setattr):
    """Shortens the waits, in this process or in one that `spawn` starts."""
    set_attribute(lease, "LEASE_SECS", 3.0)
    set_attribute(uploader, "PAUSE_SECS", 0.05)
    set_attribute(uploader, "ROUND_SECS", 0.3)
    set_attribute(client, "RETRY_SECS", 2.0)


@contextlib.contextmanager
def serving():
    store = ObjectStore()
    threading.Thread(target=store.server.serve_forever, daemon=True).start()
    try:
        yield store
    finally:
        store.server.shutdown()
