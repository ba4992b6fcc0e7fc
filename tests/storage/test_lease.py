"""One writer at a time in a bucket."""

import concurrent.futures
import json
import threading
import time

import pytest

from controller.errors import ConfigError, RunError
from controller.support import files, locks
from controller.support.storage import lease
from controller.support.storage.client import Client

LEASE = "run/.training.lock"


def record(holder, secs=3.0):
    return json.dumps({"holder": holder, "secs": secs}).encode()


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_of_those_that_start_together_exactly_one_gets_it(bucket, scheme):
    count = 4
    together = threading.Barrier(count)

    def contend(_):
        together.wait()
        try:
            with lease.held(f"{scheme}://{bucket.name}/{LEASE}", ConfigError("taken")):
                together.wait(60)
                return True
        except ConfigError:
            together.wait(60)
            return False

    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        assert sum(threads.map(contend, range(count))) == 1


def test_a_dead_holders_lease_is_waited_for_whatever_this_clock_says(bucket, monkeypatch):
    run = f"{bucket.url}/run"
    bucket.put(LEASE, record("dead", secs=1.5))
    began = time.monotonic()
    assert locks.has_trainer(run)
    true_clocks = lease.time
    wrong = type("Clocks", (), vars(true_clocks) | {"time": lambda: true_clocks.time() + 3600})
    monkeypatch.setattr(lease, "time", wrong)
    with locks.training_lock(run):
        assert time.monotonic() - began >= 1.5
    monkeypatch.setattr(lease, "time", true_clocks)
    assert not locks.has_trainer(run)
    assert list(bucket.objects()) == [LEASE]


def test_a_renewal_whose_answer_is_lost_does_not_lose_the_lease(bucket):
    with lease.held(f"{bucket.url}/{LEASE}", ConfigError("taken")) as ours:
        losses = iter([True])
        bucket.loses_answer = lambda request: next(losses, False)
        ours.renew()
        assert not ours.is_lost


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_write_that_was_under_way_does_not_replace_a_successors_file(bucket, scheme):
    run = f"{scheme}://{bucket.name}/run"
    bucket.put("run/run.json", b"old")

    def take_over(request):
        if (request.method, request.key) == ("PUT", "run/run.json"):
            bucket.put(LEASE, record("successor"))
            bucket.put("run/run.json", b"the successor's")

    with pytest.raises(RunError, match="has taken over"), locks.training_lock(run):
        bucket.fails = take_over
        files.replace(f"{run}/run.json", b"late")
    assert bucket.objects() == {LEASE: record("successor"), "run/run.json": b"the successor's"}


def test_a_large_upload_is_not_completed_once_the_lease_is_lost(bucket, tmp_path):
    (tmp_path / "data").write_bytes(b"x" * 10)
    checks = iter([None, RunError("lost")])

    def check():
        if error := next(checks):
            raise error

    with pytest.raises(RunError, match="lost"):
        Client().upload(str(tmp_path / "data"), f"{bucket.url}/data", 10, check)
    assert not bucket.objects()


def test_a_store_that_ignores_conditions_is_refused(bucket):
    bucket.ignores_conditions = True
    with pytest.raises(ConfigError, match="ignores the conditions"):
        locks.training_lock(f"{bucket.url}/run").__enter__()


def test_credentials_that_may_only_read_are_refused(bucket):
    bucket.fails = lambda request: 403 if request.method == "PUT" else None
    with pytest.raises(ConfigError, match="Check the credentials"):
        locks.training_lock(f"{bucket.url}/run").__enter__()
