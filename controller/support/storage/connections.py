"""Connects to a bucket, with the credentials and the endpoint that its cloud's own tools use."""

import datetime
import functools
import os
from typing import TYPE_CHECKING, Any

from controller.errors import ConfigError, RunError
from controller.support import extras

if TYPE_CHECKING:
    from obstore.store import GCSStore, S3Store

SCHEMES = ("s3://", "gs://")

# A request may take long if it is large, so it is the silence between its bytes that is limited.
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "60s", "timeout": "1h"}
# boto3 renews credentials ten minutes before they expire, and obstore asks five minutes early.
_CREDENTIALS_LAST = datetime.timedelta(minutes=9)

_connected_in: set[int] = set()  # The process that has made requests, if one has.


def is_bucket(path: str) -> bool:
    return path.startswith(SCHEMES)


def has_connected() -> bool:
    """Returns whether this process has used a bucket. After that, a forked child cannot."""
    return bool(_connected_in)


def connect(bucket_url: str, retry_secs: float) -> "S3Store | GCSStore":
    """Returns a bucket's client, which tries a failed request again for up to `retry_secs`."""
    if _connected_in - {os.getpid()}:  # The client's threads are gone, so a request would hang.
        raise RunError(
            f"Cannot use {bucket_url} in a process that was forked from one that had used a "
            "bucket. Start the process with multiprocessing's 'spawn' or 'forkserver'."
        )
    prefixes = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_")
    environment = tuple(item for item in os.environ.items() if item[0].startswith(prefixes))
    store = _connect(bucket_url, retry_secs, environment)
    _connected_in.add(os.getpid())
    return store


@functools.cache
def _connect(bucket_url: str, retry_secs: float, _environment: object) -> "S3Store | GCSStore":
    """Makes a client. The environment is a key of the cache, since a notebook may change it."""
    scheme, _, bucket = bucket_url.partition("://")
    if not bucket:
        raise ConfigError(f"{scheme}:// needs the name of a bucket, as in {scheme}://bucket/run.")
    extras.require("obstore", "s3" if scheme == "s3" else "gcs", bucket_url)
    retries = {
        "backoff": {"max_backoff": datetime.timedelta(seconds=2)},
        "max_retries": 1000,
        "retry_timeout": datetime.timedelta(seconds=retry_secs),
    }
    if scheme == "s3":
        return _connect_to_s3(bucket, retries)
    return _connect_to_google(bucket, retries)


def _connect_to_s3(bucket: str, retries: Any) -> "S3Store":
    # obstore alone knows neither ~/.aws nor profiles.
    extras.require("boto3", "s3", f"s3://{bucket}")
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        credentials = session.get_credentials()
        if credentials is None:
            raise ConfigError(
                f"There are no credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
        credentials.get_frozen_credentials()  # A login that has expired shows here.
        settings = session.client("s3").meta
    except (BotoCoreError, ClientError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"Cannot connect to s3://{bucket}: {error}") from error
    # With no region set, boto3 names one that only it understands.
    region = "us-east-1" if settings.region_name == "aws-global" else settings.region_name
    return S3Store(
        bucket,
        config={"endpoint": settings.endpoint_url, "region": region},
        credential_provider=Boto3CredentialProvider(session, ttl=_CREDENTIALS_LAST),
        client_options=_options_for(settings.endpoint_url),
        retry_config=retries,
    )


def _connect_to_google(bucket: str, retries: Any) -> "GCSStore":
    from obstore.exceptions import BaseError
    from obstore.store import GCSStore

    config: Any = {}
    endpoint = os.environ.get("STORAGE_EMULATOR_HOST", "")
    if endpoint:
        endpoint = endpoint if "://" in endpoint else f"http://{endpoint}"
        # An emulator checks no token, and with one given, the client looks for no other.
        config = {"base_url": endpoint, "bearer_token": "emulator"}
    try:
        return GCSStore(
            bucket, config=config, client_options=_options_for(endpoint), retry_config=retries
        )
    except BaseError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"Cannot connect to gs://{bucket}: {cause}") from None


def _options_for(endpoint: str) -> Any:
    return _TIMEOUTS | {"allow_http": endpoint.startswith("http://")}
