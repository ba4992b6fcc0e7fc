"""`files` in a bucket, directly and through a mirror, against a disk."""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import controller
from controller.errors import ConfigError, FileError
from controller.support import files, locks
from controller.support.storage import client, downloads, scratch
from tests.helpers import ROOT

NAMES = ["a", "b c", "100%+#.json", "sub/a", "sub/é", "sub/deep/x"]


def view(root):
    paths = [f"{root}/{name}" for name in NAMES]
    found = {
        name: files.exists(path) and files.read(path)
        for name, path in zip(NAMES, paths, strict=True)
    }
    listed = [name for name in files.list_names(root) if name in NAMES]
    return found, listed, [files.size(path) for path in paths if files.exists(path)]


def change(root, draws):
    path, other = (f"{root}/{name}" for name in draws.sample(NAMES, 2))
    content = draws.randbytes(draws.choice([0, 3, 50]))
    action = draws.choice(["replace", "append", "remove", "remove folder", "rename", "copy"])
    for each in (path, other):
        files.make_directory(os.path.dirname(each))
    if action in ("replace", "append"):
        getattr(files, action)(path, content)
    elif action.startswith("remove"):
        files.remove(path if action == "remove" else f"{root}/sub")
    elif files.exists(path):
        getattr(files, action)(path, other)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize("is_leased", [False, True])
def test_a_bucket_behaves_as_a_disk_does(bucket, tmp_path, scheme, is_leased):
    url, folder = f"{scheme}://{bucket.name}/run", str(tmp_path / "run")
    for launch in range(3):
        with locks.training_lock(url) if is_leased else contextlib.nullcontext():
            for root in (url, folder):
                draws = random.Random(launch)
                for number in range(30 if is_leased else 8):
                    change(root, draws)
                    if number % 10 == 0:
                        files.wait_for_upload(root)
            assert view(url) == view(folder)
        assert view(url) == view(folder)
    assert any(view(url)[0].values())


@pytest.mark.parametrize("is_leased", [False, True])
def test_a_large_file_goes_and_comes_in_parts(bucket, monkeypatch, is_leased):
    monkeypatch.setattr(client, "_PART_BYTES", 5 << 20)
    content = random.Random(0).randbytes(11 << 20)
    Path("large").write_bytes(content)
    with locks.training_lock(f"{bucket.url}/run") if is_leased else contextlib.nullcontext():
        files.copy("large", f"{bucket.url}/run/large")
    assert bucket.objects()["run/large"] == content
    files.copy(f"{bucket.url}/run/large", "back")
    assert Path("back").read_bytes() == content


def test_a_file_that_is_replaced_while_it_is_read_is_not_mixed(bucket):
    bucket.put("data", b"a" * 100)
    with files.open_for_reading(f"{bucket.url}/data") as file:
        assert file.read(10) == b"a" * 10
        bucket.put("data", b"b" * 100)
        with pytest.raises(OSError, match="has been replaced"):
            file.read(10)


def test_an_object_that_marks_a_folder_is_no_file(bucket):
    for key in ("run/", "run/train/", "run/train/metrics.jsonl"):
        bucket.put(key, b"")
    run = f"{bucket.url}/run"
    assert files.list_names(run) == ["train"]
    with locks.training_lock(run):
        assert files.list_names(f"{run}/train") == ["metrics.jsonl"]
        assert files.version(f"{run}/train") is None


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_removing_the_top_folder_leaves_the_bucket(bucket, scheme):
    files.remove(f"{scheme}://{bucket.name}")
    assert {request.method for request in bucket.requests} == {"GET"}


def test_a_save_that_was_cut_off_on_a_disk_is_set_aside_in_a_bucket(bucket):
    bucket.put("run/ckpt-1.saving", b"")
    bucket.put("run/ckpt-1_temp/part-0.data-00000-of-00001", b"half")
    controller.save_checkpoint(f"{bucket.url}/run", {"a": 1}, step=1)
    aside = "run/damaged/ckpt-1.1/ckpt-1_temp/part-0.data-00000-of-00001"
    assert [key for key in bucket.objects() if "_temp" in key] == [aside]
    assert controller.load_latest_checkpoint(f"{bucket.url}/run") == ({"a": 1}, 1)


def test_a_draft_is_private(bucket):
    with files.drafting(f"{bucket.url}/predictions.csv") as draft:
        assert not Path(draft).parent.stat().st_mode & 0o077
    assert not Path(draft).parent.exists()


def test_the_local_disk_has_only_the_last_checkpoints_of_a_writer_or_a_reader(bucket, monkeypatch):
    monkeypatch.setattr(downloads, "_MAX_CHECKPOINT_BYTES", 0)
    monkeypatch.setattr(downloads, "_CHECKPOINTS_IN_USE", 2)
    run = f"{bucket.url}/run"
    tensors = [f"{run}/ckpt-{step}.data-00000-of-00001" for step in range(6)]

    def count_local():
        return len(list(Path(scratch.new_folder()).parent.rglob("*.data-*")))

    downloads.drop(lambda copy: True)
    with locks.training_lock(run):
        for step, path in enumerate(tensors):
            files.write(path, path.encode())
            files.write(f"{run}/ckpt-{step}.json", b"{}")
            files.wait_for_upload(run)
        assert count_local() <= 3
        assert files.read(tensors[0]) == tensors[0].encode()
    for path in tensors:
        assert Path(files.readable_folder([path]), os.path.basename(path)).read_text() == path
        assert count_local() == 2


def test_what_cannot_work_is_refused_with_its_cause(bucket, monkeypatch):
    for path, cause in [
        ("s3://absent/run", "There is no bucket s3://absent"),
        ("gs://absent/run", "There is no bucket gs://absent"),
        ("s3://", "needs the name of a bucket"),
        (f"{bucket.url}/a//b", "cannot have '//'"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            files.checkpoint_directory(path)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    with pytest.raises(ConfigError, match="Check the credentials"):
        files.checkpoint_directory(bucket.url)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(ConfigError, match="There are no credentials"):
        files.checkpoint_directory(bucket.url)


def test_a_profile_gives_the_credentials_and_the_endpoint(bucket, monkeypatch, tmp_path):
    settings = {name: os.environ[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
    lines = [f"{name.lower()} = {value}" for name, value in settings.items()]
    Path("aws").write_text(
        "\n".join(["[profile lab]", *lines, f"endpoint_url = {bucket.endpoint}"])
    )
    for name in (*settings, "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    # Were the profile's endpoint passed over, the request must still not leave this machine.
    monkeypatch.setenv("HTTPS_PROXY", bucket.endpoint)
    files.write(f"{bucket.url}/note", b"x")
    assert bucket.objects() == {"note": b"x"}


def test_a_store_that_fails_is_tried_again_and_then_exits_1(bucket, monkeypatch):
    failures = iter([503, 500])
    bucket.fails = lambda request: next(failures, None)
    files.write(f"{bucket.url}/note", b"x")
    assert bucket.objects() == {"note": b"x"}
    monkeypatch.setattr(client, "RETRY_SECS", 0.2)
    bucket.fails = lambda request: 503
    with pytest.raises(FileError, match="The store has failed") as raised:
        files.checkpoint_directory(bucket.url)
    assert raised.value.exit_code == 1


def test_the_local_folder_of_a_killed_process_is_removed_and_a_live_ones_is_not():
    ours = scratch.new_folder()
    program = "import os; from controller.support.storage import scratch"
    program += "; print(scratch.new_folder(), flush=True)"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": tempfile.gettempdir()}

    def folder_of(ending):
        command = [sys.executable, "-c", f"{program}; {ending}"]
        return subprocess.run(
            command, capture_output=True, text=True, env=environment
        ).stdout.strip()

    killed = folder_of("os.kill(os.getpid(), 9)")
    ended = folder_of("pass")
    assert killed and ended
    assert [os.path.exists(folder) for folder in (ours, killed, ended)] == [True, False, False]
