"""The JSON file that commits a checkpoint. Readable without TensorFlow."""

import dataclasses
import hashlib
import json
import os
import re
from typing import Any

from controller.errors import ConfigError, DamagedCheckpoint
from controller.support import files

FORMAT_VERSION = 3

_INDEX_NAME = re.compile(r"ckpt-(0|[1-9][0-9]*)\.index")
_MANIFEST_NAME = re.compile(r"ckpt-(0|[1-9][0-9]*)\.json")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint."""

    directory: str
    step: int
    time: float
    launch: int
    sizes: dict[str, int]
    index_sha256: str
    format: int = FORMAT_VERSION
    # A small checkpoint's tensors, from when `tensors.verify` has read them until they are loaded.
    verified: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def prefix(self) -> str:
        return prefix_of(self.directory, self.step)

    def manifest(self, state: Any) -> bytes:
        """`state` is whatever else must come back with the tensors, as JSON values."""
        content = {
            "format": self.format,
            "step": self.step,
            "time": self.time,
            "launch": self.launch,
            "files": self.sizes,
            "index_sha256": self.index_sha256,
            "state_sha256": _digest_of_state(state),
            "state": state,
        }
        return json.dumps(content, allow_nan=False).encode() + b"\n"

    def read_state(self) -> Any:
        return _read(self.directory, self.step)[1]

    def require_sizes(self) -> None:
        for name, size in self.sizes.items():
            found, _ = files.version(os.path.join(self.directory, name)) or (None, None)
            if found != size:
                problem = "is missing" if found is None else f"has {found:,} bytes, not {size:,}"
                raise DamagedCheckpoint(f"{name} {problem}")


def prefix_of(directory: str, step: int) -> str:
    return os.path.join(directory, f"ckpt-{step}")


def committed_steps(directory: str) -> list[int]:
    matches = map(_MANIFEST_NAME.fullmatch, files.list_names(directory))
    return sorted(int(match[1]) for match in matches if match)


def read_checkpoint(directory: str, step: int) -> Checkpoint:
    return _read(directory, step)[0]


def list_checkpoints(directory: str) -> tuple[list[Checkpoint], dict[int, str]]:
    """The checkpoints, oldest first, and what is wrong with those that are plainly damaged."""
    checkpoints, problems = [], {}
    for step in committed_steps(directory):
        try:
            checkpoint = read_checkpoint(directory, step)
            checkpoint.require_sizes()
            checkpoints.append(checkpoint)
        except FileNotFoundError:
            continue  # A live trainer pruned it after the listing.
        except DamagedCheckpoint as damage:
            if files.exists(prefix_of(directory, step) + ".json"):
                problems[step] = damage.message
    return checkpoints, problems


def without_manifest(directory: str) -> dict[int, str]:
    """The steps whose tensors are there with no manifest, and no marker of a save or a deletion."""
    names = set(files.list_names(directory))
    steps = (int(match[1]) for match in map(_INDEX_NAME.fullmatch, names) if match)
    return {
        step: f"ckpt-{step}.json is missing"
        for step in steps
        if names.isdisjoint(f"ckpt-{step}.{end}" for end in ("json", "saving", "deleting"))
    }


def newer_format(path: str, version: int) -> ConfigError:
    return ConfigError(
        f"{path} has format version {version}, and this Epicycle reads up to version "
        f"{FORMAT_VERSION}. Upgrade Epicycle."
    )


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_of_state(state: Any) -> str:
    return sha256(json.dumps(state, sort_keys=True).encode())


def _read(directory: str, step: int) -> tuple[Checkpoint, Any]:
    path = prefix_of(directory, step) + ".json"
    try:
        content = json.loads(files.read(path))
        if content["format"] > FORMAT_VERSION:
            raise newer_format(path, content["format"])
        checkpoint = Checkpoint(
            directory,
            content["step"],
            float(content["time"]),
            int(content["launch"]),
            dict(content["files"]),
            content["index_sha256"],
            content["format"],
        )
        is_whole = content["state_sha256"] == _digest_of_state(content["state"])
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"ckpt-{step}.json is unreadable ({error!r})") from error
    owns_its_files = all(
        name.startswith(f"ckpt-{step}.") and "/" not in name for name in checkpoint.sizes
    )
    if checkpoint.step != step or not is_whole or not owns_its_files:
        raise DamagedCheckpoint(f"ckpt-{step}.json is not the manifest that was committed")
    return checkpoint, content["state"]
