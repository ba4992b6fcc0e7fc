"""The JSON file that commits a checkpoint. Reading it does not load TensorFlow."""

import dataclasses
import errno
import hashlib
import json
import os
import re
from typing import TYPE_CHECKING

from controller.errors import ConfigError, DamagedCheckpoint
from controller.support import files
from controller.support.layout import CHECKPOINT_MARKERS
from controller.support.storage.connections import is_bucket
from controller.types import Json

if TYPE_CHECKING:
    import tensorflow as tf

FORMAT_VERSION = 3

_INDEX_NAME = re.compile(r"ckpt-(0|[1-9][0-9]*)\.index")
_MANIFEST_NAME = re.compile(r"ckpt-(0|[1-9][0-9]*)\.json")


@dataclasses.dataclass(frozen=True)
class FrozenFile:
    """The data file that holds a checkpoint's frozen weights, which later ones may link to.

    Attributes:
      tensors: The type and shape of each of its tensors, by key. The file has them in sorted order.
      crc32c: The checksum of the whole file.
      index: TensorFlow's index of this file alone, in base64. Linking to the file needs it.
      checksums: The CRC-32C of each tensor that was expected not to change. That includes any
        which did change, and so went into the other data file.
    """

    name: str
    tensors: dict[str, str]
    crc32c: int
    index: str
    checksums: dict[str, int]

    @classmethod
    def from_json(cls, content: Json) -> "FrozenFile":
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint, as its manifest describes it.

    Attributes:
      time: When it was written, in seconds since the epoch.
      launch: The number of the launch that wrote it.
      sizes: The size in bytes of each of its files, by name.
      index_sha256: The digest of the `.index` file, which holds the checksums of the data.
      frozen: Its file of frozen weights, if it has one.
      verified: A small checkpoint's tensors, from when `tensors.verify` has read them until they
        are loaded.
    """

    directory: str
    step: int
    time: float
    launch: int
    sizes: dict[str, int]
    index_sha256: str
    format: int = FORMAT_VERSION
    frozen: FrozenFile | None = dataclasses.field(default=None, repr=False)
    verified: dict[str, "tf.Tensor"] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )

    @property
    def prefix(self) -> str:
        """The path that TensorFlow knows it by, which is that of its files without an ending."""
        return prefix_of(self.directory, self.step)

    def manifest(self, state: Json) -> bytes:
        """Returns its manifest. `state` is whatever else must come back with the tensors."""
        content = {
            "format": self.format,
            "step": self.step,
            "time": self.time,
            "launch": self.launch,
            "files": self.sizes,
            "index_sha256": self.index_sha256,
            "state_sha256": _digest_of(state),
            "state": state,
        }
        if self.frozen:
            frozen = dataclasses.asdict(self.frozen)
            content |= {"frozen_sha256": _digest_of(frozen), "frozen": frozen}
        return json.dumps(content, allow_nan=False).encode() + b"\n"

    def read_state(self) -> Json:
        """Returns the `state` that was committed with it."""
        _, state = _read(self.directory, self.step)
        return state

    def require_sizes(self) -> None:
        """Raises DamagedCheckpoint if one of its files is missing, or has another size."""
        for name, size in self.sizes.items():
            version = files.version(os.path.join(self.directory, name))
            if version is None:
                raise DamagedCheckpoint(f"{name} is missing")
            found, _ = version
            if found != size:
                raise DamagedCheckpoint(f"{name} has {found:,} bytes, not {size:,}")


def prefix_of(directory: str, step: int) -> str:
    return os.path.join(directory, f"ckpt-{step}")


def readable_prefix(prefix: str) -> str:
    """Returns a prefix by which TensorFlow can read a checkpoint, after fetching it if need be."""
    if not is_bucket(prefix):
        return prefix
    directory, name = os.path.split(prefix)
    starts = (f"{name}.index", f"{name}.data-")
    parts = [part for part in files.list_names(directory) if part.startswith(starts)]
    if not parts:
        raise FileNotFoundError(errno.ENOENT, "There is no such checkpoint", prefix)
    folder = files.readable_folder([os.path.join(directory, part) for part in parts])
    return os.path.join(folder, name)


def committed_steps(directory: str) -> list[int]:
    """Returns the steps that have a manifest, in order."""
    matches = map(_MANIFEST_NAME.fullmatch, files.list_names(directory))
    return sorted(int(match[1]) for match in matches if match)


def read_checkpoint(directory: str, step: int) -> Checkpoint:
    """Reads a step's manifest, and raises DamagedCheckpoint if it is not as it was committed."""
    checkpoint, _ = _read(directory, step)
    return checkpoint


def list_checkpoints(directory: str) -> tuple[list[Checkpoint], dict[int, str]]:
    """Returns the checkpoints, oldest first, and what is wrong with each plainly damaged step."""
    checkpoints = []
    problems = {}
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
    """Returns a message for each step whose tensors have lost their manifest.

    A step that has the marker of a save or of a deletion does not count.
    """
    names = set(files.list_names(directory))
    steps = (int(match[1]) for match in map(_INDEX_NAME.fullmatch, names) if match)
    endings = (".json", *CHECKPOINT_MARKERS)
    return {
        step: f"ckpt-{step}.json is missing"
        for step in steps
        if names.isdisjoint(f"ckpt-{step}{ending}" for ending in endings)
    }


def newer_format(path: str, version: int) -> ConfigError:
    """Returns the error for a file that a later Epicycle has written."""
    return ConfigError(
        f"{path} has format version {version}, and this Epicycle reads up to version "
        f"{FORMAT_VERSION}. Upgrade Epicycle."
    )


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_of(content: Json) -> str:
    return sha256(json.dumps(content, sort_keys=True).encode())


def _read(directory: str, step: int) -> tuple[Checkpoint, Json]:
    """Returns the checkpoint and the state in a step's manifest, once it has checked them."""
    path = prefix_of(directory, step) + ".json"
    try:
        content = json.loads(files.read(path))
        if content["format"] > FORMAT_VERSION:
            raise newer_format(path, content["format"])
        frozen = content.get("frozen")
        checkpoint = Checkpoint(
            directory=directory,
            step=content["step"],
            time=float(content["time"]),
            launch=int(content["launch"]),
            sizes=dict(content["files"]),
            index_sha256=content["index_sha256"],
            format=content["format"],
            frozen=FrozenFile.from_json(frozen) if frozen else None,
        )
        is_whole = content["state_sha256"] == _digest_of(content["state"])
        if frozen:
            is_whole = is_whole and content["frozen_sha256"] == _digest_of(frozen)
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
