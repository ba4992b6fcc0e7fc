"""A lock on a file server, which may be a dead machine's. The list of mounts is made up."""

import contextlib
import os
import types
from pathlib import Path

import pytest

from controller.errors import ConfigError, RunError
from controller.support import locks, mounts


def mount_as(kind, monkeypatch):
    device = os.stat(".").st_dev
    ours = f"36 25 {os.major(device)}:{os.minor(device)} / /a\\040b rw shared:1 - {kind} host:/ rw"
    Path("mounts").write_text(f"25 1 999:1 / / rw - nfs host:/ rw\n{ours}\n")
    monkeypatch.setattr(mounts, "MOUNTS", Path("mounts"))


@pytest.fixture
def while_waiting(monkeypatch):
    """Puts the folder on NFS, and takes what is to happen at each pause in a wait for a lock."""
    mount_as("nfs4", monkeypatch)
    monkeypatch.setattr(mounts, "LOCKS", Path(os.devnull))  # Any holder is on another machine.
    clock = types.SimpleNamespace(now=0.0)

    def install(action):
        def sleep(secs):
            clock.now += secs
            action(clock.now)

        fake = types.SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now)
        monkeypatch.setattr(locks, "time", fake)

    return install


def take_training_lock(directory):
    with locks.training_lock(directory):
        assert locks.has_trainer(directory)


each_way = pytest.mark.parametrize("enter", [locks.refuse_second_trainer, take_training_lock])


@each_way
def test_a_dead_machines_lock_is_waited_for(while_waiting, enter):
    with contextlib.ExitStack() as lease:
        lease.enter_context(locks.training_lock("run"))
        while_waiting(lambda now: now > 90 and lease.close())
        enter("run")


@each_way
def test_a_lock_that_stays_exits_1(while_waiting, enter):
    while_waiting(lambda _: None)
    with locks.training_lock("run"), pytest.raises(RunError, match="Launch again later"):
        enter("run")


@each_way
def test_a_trainer_that_shows_life_is_a_second_trainer(while_waiting, enter):
    while_waiting(lambda now: Path("run/run.json").write_text(str(int(now))))
    with locks.training_lock("run"), pytest.raises(ConfigError, match="Another trainer"):
        enter("run")


def test_a_live_trainer_says_nothing_of_an_evaluators_lock(while_waiting):
    while_waiting(lambda now: Path("run/run.json").write_text(str(int(now))))
    with locks.evaluation_lock("run"), pytest.raises(RunError), locks.evaluation_lock("run"):
        pass


@each_way
def test_on_a_local_disk_a_holder_is_alive(monkeypatch, enter):
    mount_as("ext4", monkeypatch)
    monkeypatch.setattr(mounts, "LOCKS", Path(os.devnull))  # The holder is in another container.
    with locks.training_lock("run"), pytest.raises(ConfigError, match="Another trainer"):
        enter("run")


def test_a_holder_on_this_machine_is_alive_on_any_file_system(monkeypatch):
    mount_as("fuse.fuse-overlayfs", monkeypatch)
    monkeypatch.setattr(locks, "_SERVER_WAIT_SECS", 0)
    refused = pytest.raises(ConfigError, match="Another process is recording")
    with locks.evaluation_lock("run"), refused, locks.evaluation_lock("run"):
        pass
