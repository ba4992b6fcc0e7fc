"""Makes a checkpoint's vocabularies and statistics win over those that are adapted afresh."""

import collections
import contextlib
import itertools
import logging
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from controller.checkpoints.tensors import TensorReader
from controller.compat import adapted
from controller.engine.parts import ModelParts
from controller.errors import ConfigError

_log = logging.getLogger("epicycle")

_ROUNDING = 1e-4


def differing_states(
    parts: ModelParts, reader: TensorReader, paths: Collection[str]
) -> dict[str, adapted.State]:
    """What the checkpoint has for those of these layers that now have something else."""
    differing = {}
    for path in paths:
        keys = {name: f"{path}/{name}" for name in adapted.PARTS}
        saved = {name: reader.read(key) for name, key in keys.items() if key in reader.shapes}
        layer = parts.adaptable[path]
        if set(saved) <= {"idf_weights"}:  # Format 1 has no more than these.
            continue
        if not adapted.can_take(layer, saved):
            raise ConfigError(
                f"{reader.prefix} does not fit: {parts.describe(path)} cannot take the "
                f"{_describe(saved)} that it was trained with. Undo the change to that layer."
            )
        if adapted.digest(saved) != adapted.digest(adapted.state_of(layer)):
            differing[path] = saved
    return differing


def take_if_only_rounded(parts: ModelParts, reader: TensorReader) -> None:
    """Gives a Normalization the checkpoint's statistics, if its own differ only by rounding.

    They do so when it is adapted to the same examples in another order.
    """
    for path, layer in parts.adaptable.items():
        own = adapted.state_of(layer)
        keys = {name: f"{path}/{name}" for name in ("mean", "variance")}
        if "mean" not in own or not set(keys.values()) <= reader.shapes.keys():
            continue
        saved = {name: reader.read(key) for name, key in keys.items()}
        if not adapted.can_take(layer, saved):
            continue
        scale = np.sqrt(saved["variance"]) + np.abs(saved["mean"])
        is_near = np.abs(own["mean"] - saved["mean"]) <= _ROUNDING * scale
        if is_near.all() and np.allclose(own["variance"], saved["variance"], _ROUNDING, 0):
            adapted.set_state(layer, saved)


def warn_of_vocabularies_left_out(parts: ModelParts, reader: TensorReader) -> None:
    for path, layer in parts.adaptable.items():
        if (key := f"{path}/vocabulary") in reader.shapes:
            own = adapted.state_of(layer).get("vocabulary", [])
            if not np.array_equal(own, reader.read(key)):
                _log.warning(
                    "%s keeps its own vocabulary, which is not the checkpoint's. Any weights "
                    "that WarmStart loads after it were trained on other ids.",
                    parts.describe(path),
                )


def _describe(state: adapted.State) -> str:
    if "vocabulary" in state:
        return f"vocabulary of {len(state['vocabulary']):,} tokens"
    return "bin boundaries" if "bin_boundaries" in state else "mean and variance"


class Adaptations:
    """Sees layers being adapted in the user's code, and can overrule the result on the spot.

    A layer that is still being wired into a model has no key. But building again gives the same
    fresh state again, so that is what it is known by.
    """

    def __init__(self) -> None:
        self._replacements: dict[str, Iterator[adapted.State]] = {}
        self._is_busy = False
        self._outside_model: set[str] = set()
        self.explanation = ""  # For a checkpoint that then does not fit.
        self.forget_events()

    def forget_events(self) -> None:
        self._events: dict[str, dict[int, Any]] = collections.defaultdict(dict)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return adapted.watching(self._note)

    def overrule(self, parts: ModelParts, reader: TensorReader, paths: Collection[str]) -> bool:
        """Gives these layers the checkpoint's state, and any that later comes out as they did.

        Returns whether to build again, since pipelines or layers may be made from the fresh state.
        """
        saved = differing_states(parts, reader, paths)
        fresh = {path: adapted.state_of(layer) for path, layer in parts.adaptable.items()}
        replaced = [path for path in saved if adapted.is_learnt(fresh[path])]
        self._outside_model = {path for path in replaced if path.startswith("task/")}
        if replaced:
            turns = {identity: turn for turn, identity in enumerate(self._events["settled"])}
            alike = collections.defaultdict(list)
            for path in sorted(fresh, key=lambda path: turns.get(id(parts.adaptable[path]), -1)):
                if id(parts.adaptable[path]) in turns and adapted.is_learnt(fresh[path]):
                    alike[adapted.digest(fresh[path])].append(saved.get(path, fresh[path]))
            self._replacements = {digest: itertools.cycle(each) for digest, each in alike.items()}
            lines = [
                f"{parts.describe(path)} takes the checkpoint's {_describe(saved[path])}, in "
                f"place of the {_describe(fresh[path])} that it was given just now."
                for path in replaced
            ]
            _log.info("%s", "\n".join(lines))
            self.explanation = "\n".join([*lines, "Size layers by its vocabulary_size().\n"])
        self.take(parts, reader, saved)
        return bool(replaced) or any(path.startswith("task/") for path in saved)

    def take(self, parts: ModelParts, reader: TensorReader, paths: Collection[str]) -> None:
        differing = differing_states(parts, reader, paths)
        with self._looking_away():
            for path, state in differing.items():
                adapted.set_state(parts.adaptable[path], state)
        for layer in parts.layers.values() if differing else ():
            adapted.expect_no_adapt(layer)
        self.refresh(parts)

    def refresh(self, parts: ModelParts) -> None:
        with self._looking_away():
            for layer in parts.layers.values():
                adapted.refresh(layer)

    def require_inputs_to_follow(self, parts: ModelParts, reader: TensorReader) -> None:
        """Call it after building again. Data that was encoded once, earlier, has the fresh ids."""
        paths = self._outside_model & set(parts.adaptable)
        missed = differing_states(parts, reader, paths)
        for path in sorted(paths):
            layer = parts.adaptable[path]
            is_used = any(id(layer) in layers for layers in self._events.values())
            if path in missed or not (is_used or getattr(layer, "invert", False)):
                raise ConfigError(
                    f"{parts.describe(path)} was adapted to other data than in {reader.prefix}, "
                    "and the inputs cannot be made again with the checkpoint's. Apply it in "
                    "build_inputs, with nothing cached, or bring back the data."
                )

    @contextlib.contextmanager
    def _looking_away(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def warn_of_unkept(self, parts: ModelParts) -> None:
        kept = set(map(id, parts.adaptable.values()))
        for identity, layer in self._events["adapted"].items():
            if identity not in kept and identity in self._events["called"]:
                _log.warning(
                    "No checkpoint holds what the layer %r was adapted to, so if the data changes, "
                    "the model's inputs will too. Keep it in the model, or on the Task.",
                    layer.name,
                )

    def _note(self, event: str, layer: Any) -> None:
        if self._is_busy:
            return
        self._events[event][id(layer)] = layer
        if event != "called":
            self._events["settled"][id(layer)] = layer
            fresh = self._replacements and adapted.digest(adapted.state_of(layer))
            if fresh and fresh in self._replacements:
                with self._looking_away():
                    adapted.set_state(layer, next(self._replacements[fresh]))
