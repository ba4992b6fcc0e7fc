"""Makes a checkpoint's vocabularies and statistics win over those that are adapted afresh."""

import collections
import contextlib
import itertools
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from controller.checkpoints.tensors import TensorReader
from controller.compat import adapted
from controller.engine.parts import ModelParts
from controller.errors import ConfigError
from controller.migration import format_1_tensors
from controller.records.acceptance import Acceptance
from controller.support.messages import some
from controller.types import Layer

_log = logging.getLogger("epicycle")

_ROUNDING = 1e-4
_UNKEPT = "unkept/"

_StatesByPath = Mapping[str, adapted.State]


def differing_states(
    parts: ModelParts, reader: TensorReader, paths: Collection[str]
) -> dict[str, adapted.State]:
    """Returns the checkpoint's state for each of these layers that now has another, by path."""
    differing = {}
    for path in paths:
        keys = {name: f"{path}/{name}" for name in adapted.PARTS}
        saved = {name: reader.read(key) for name, key in keys.items() if key in reader.shapes}
        layer = parts.adaptable[path]
        if not format_1_tensors.has_adapted_state(saved):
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
        is_saved = all(key in reader.shapes for key in keys.values())
        if "mean" not in own or not is_saved:
            continue
        saved = {name: reader.read(key) for name, key in keys.items()}
        if adapted.can_take(layer, saved) and _differ_only_by_rounding(own, saved):
            adapted.set_state(layer, saved)


def require_same_ids(
    parts: ModelParts, reader: TensorReader, loaded: Collection[str], acceptance: Acceptance
) -> None:
    """Refuses a warm start that has `loaded` weights for the ids of another vocabulary."""
    for path, layer in parts.adaptable.items():
        key = f"{path}/vocabulary"
        if key not in reader.shapes or not isinstance(layer, adapted.LOOKUPS):
            continue
        own = adapted.state_of(layer).get("vocabulary", [])
        saved = reader.read(key)
        if np.array_equal(own[: len(saved)], saved):  # Any new tokens come after the old ones.
            continue
        if misled := _loaded_by_id(parts, layer.vocabulary_size(), loaded):
            acceptance.require(
                f"{parts.describe(path)} has another vocabulary than in {reader.prefix}, so "
                f"{some(misled)} would get other ids than in training.",
                "Have WarmStart load that layer too, which it does for one on the Task only if it "
                "has no patterns. Or leave those weights out with WarmStart.exclude.",
            )


def _loaded_by_id(parts: ModelParts, num_ids: int, loaded: Collection[str]) -> list[str]:
    """Returns the `loaded` weights that have a row or a column for each id of a vocabulary.

    If no shape shows which those are, it suspects the embeddings that are large enough, or else
    every weight. The user has seen to the matter if any of the suspects is left out.
    """
    shapes = {key: variable.shape.as_list() for key, variable in parts.model_weights().items()}
    if by_shape := [key for key, shape in shapes.items() if num_ids in shape]:
        return [key for key in by_shape if key in loaded]
    tables = [key for key in shapes if key.endswith("/embeddings") and shapes[key][0] > num_ids]
    suspects = tables or list(shapes)
    return suspects if all(key in loaded for key in suspects) else []


def unkept_states(reader: TensorReader) -> list[adapted.State]:
    """Returns the states that `Adaptations.unkept_tensors` put in a checkpoint."""
    states: dict[str, adapted.State] = collections.defaultdict(dict)
    for key, tensor in reader.read_many(key for key in reader.shapes if key.startswith(_UNKEPT)):
        number, _, name = key.rpartition("/")
        states[number][name] = tensor
    return list(states.values())


class Adaptations:
    """Sees layers being adapted in the user's code, and can overrule the result on the spot.

    A layer that is still being wired into a model has no key. But building again gives the same
    fresh state again, so the layer is known by the digest of that state.

    Attributes:
      explanation: Says what was overruled, for the error about a checkpoint that then does not fit.
    """

    def __init__(self) -> None:
        self.explanation = ""
        # For each event of `adapted.watching`, the layers that it happened to, by id and in order.
        # A layer that has been either "adapted" or "given" its state is also "settled".
        self._events: dict[str, dict[int, Layer]] = collections.defaultdict(dict)
        # By the digest of a fresh state, what the layers that come out with it get, one by one.
        self._replacements: dict[str, Iterator[adapted.State]] = {}
        self._replaced_on_task: set[str] = set()
        self._is_ignoring_events = False

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which it sees each layer that is adapted or called."""
        return adapted.watching(self._note)

    def forget_events(self) -> None:
        """Forgets the layers that it has seen, before the model is built again."""
        self._events = collections.defaultdict(dict)

    def overrule(self, parts: ModelParts, reader: TensorReader, paths: Collection[str]) -> bool:
        """Gives these layers the checkpoint's state, and any that later comes out as they did.

        Returns whether to build again, since pipelines or layers may be made from the fresh state.
        """
        saved = differing_states(parts, reader, paths)
        fresh = {path: adapted.state_of(layer) for path, layer in parts.adaptable.items()}
        replaced = [path for path in saved if adapted.is_learnt(fresh[path])]
        self._replaced_on_task = {path for path in replaced if path.startswith("task/")}
        if replaced:
            self._replacements = self._plan_replacements(parts, fresh=fresh, saved=saved)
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
        """Gives these layers the checkpoint's state."""
        differing = differing_states(parts, reader, paths)
        with self._ignoring_events():
            for path, state in differing.items():
                adapted.set_state(parts.adaptable[path], state)
        if differing:
            for layer in parts.layers.values():
                adapted.expect_no_adapt(layer)
        self.refresh(parts)

    def refresh(self, parts: ModelParts) -> None:
        """Updates the constants that layers copy from their variables."""
        with self._ignoring_events():
            for layer in parts.layers.values():
                adapted.refresh(layer)

    def require_inputs_to_follow(self, parts: ModelParts, reader: TensorReader) -> None:
        """Refuses inputs that were built again, but not with the checkpoint's state.

        Data that was encoded once, earlier, still has the fresh ids.
        """
        paths = self._replaced_on_task & set(parts.adaptable)
        missed = differing_states(parts, reader, paths)
        for path in sorted(paths):
            layer = parts.adaptable[path]
            was_seen = any(id(layer) in layers for layers in self._events.values())
            only_decodes = getattr(layer, "invert", False)
            if path in missed or not (was_seen or only_decodes):
                raise ConfigError(
                    f"{parts.describe(path)} was adapted to other data than in {reader.prefix}, "
                    "and the inputs cannot be made again with the checkpoint's. Apply it in "
                    "build_inputs, with nothing cached, or bring back the data."
                )

    def unkept_tensors(self, parts: ModelParts) -> dict[str, tf.Tensor]:
        """Returns outlines of the layers that were adapted and called, but that nothing keeps.

        A load cannot give them back to their layers, so it only checks by them.
        """
        called = [layer for layer in self._unkept(parts) if id(layer) in self._events["called"]]
        states = {adapted.digest(state): state for state in map(adapted.state_of, called)}
        return {
            f"{_UNKEPT}{number}/{name}": tensor
            for number, state in enumerate(states.values())
            for name, tensor in _outline(state).items()
        }

    def require_unkept_as_before(
        self, parts: ModelParts, reader: TensorReader, acceptance: Acceptance
    ) -> None:
        """Refuses a layer that nothing keeps, if it has learnt other values than in training."""
        saved = unkept_states(reader)
        if not saved:
            return
        current = [_outline(adapted.state_of(layer)) for layer in self._events["adapted"].values()]
        if all(_is_among(state, current) for state in saved):
            return
        for layer in self._unkept(parts):
            if not _is_among(_outline(adapted.state_of(layer)), saved):
                acceptance.require(
                    f"The layer {layer.name!r} was adapted to other data than for {reader.prefix}, "
                    "so the model would get other inputs than it was trained on.",
                    "Adapt it to the data that it had. Keep it on the Task, and later checkpoints "
                    "will restore it.",
                )

    def _unkept(self, parts: ModelParts) -> list[Layer]:
        """Returns the adapted layers that are neither in the model nor on the Task."""
        kept = {id(layer) for layer in parts.adaptable.values()}
        return [layer for layer in self._events["adapted"].values() if id(layer) not in kept]

    def _plan_replacements(
        self, parts: ModelParts, *, fresh: _StatesByPath, saved: _StatesByPath
    ) -> dict[str, Iterator[adapted.State]]:
        """Returns the states that the next build gives its layers, by their fresh state's digest.

        Layers that have the same fresh state are told apart by the order in which they settled.
        """
        order = {layer_id: place for place, layer_id in enumerate(self._events["settled"])}
        settled = [path for path in fresh if id(parts.adaptable[path]) in order]
        settled.sort(key=lambda path: order[id(parts.adaptable[path])])
        by_digest = collections.defaultdict(list)
        for path in settled:
            if adapted.is_learnt(fresh[path]):
                by_digest[adapted.digest(fresh[path])].append(saved.get(path, fresh[path]))
        return {digest: itertools.cycle(states) for digest, states in by_digest.items()}

    def _note(self, event: str, layer: Layer) -> None:
        """Records an event, and overrules the state that the layer has just got, if it is to."""
        if self._is_ignoring_events:
            return
        self._events[event][id(layer)] = layer
        if event == "called":
            return
        self._events["settled"][id(layer)] = layer
        if not self._replacements:
            return
        digest = adapted.digest(adapted.state_of(layer))
        if digest in self._replacements:
            with self._ignoring_events():
                adapted.set_state(layer, next(self._replacements[digest]))

    @contextlib.contextmanager
    def _ignoring_events(self) -> Iterator[None]:
        was_ignoring = self._is_ignoring_events
        self._is_ignoring_events = True
        try:
            yield
        finally:
            self._is_ignoring_events = was_ignoring


def _outline(state: adapted.State) -> adapted.State:
    """Returns statistics as they are, and else a digest, since a vocabulary is the users' text."""
    return state if "mean" in state else {"digest": tf.constant(adapted.digest(state))}


def _is_among(state: adapted.State, others: Iterable[adapted.State]) -> bool:
    """Returns whether any of the `others` is the same as `state`, but for rounding."""

    def is_same(other: adapted.State) -> bool:
        if "mean" in state and "mean" in other and state["mean"].shape == other["mean"].shape:
            return _differ_only_by_rounding(state, other)
        return adapted.digest(state) == adapted.digest(other)

    return any(map(is_same, others))


def _differ_only_by_rounding(own: adapted.State, saved: adapted.State) -> bool:
    scale = np.sqrt(saved["variance"]) + np.abs(saved["mean"])
    means_are_near = (np.abs(own["mean"] - saved["mean"]) <= _ROUNDING * scale).all()
    if not means_are_near:
        return False
    return np.allclose(own["variance"], saved["variance"], rtol=_ROUNDING, atol=0)


def _describe(state: adapted.State) -> str:
    if "vocabulary" in state:
        return f"vocabulary of {len(state['vocabulary']):,} tokens"
    return "bin boundaries" if "bin_boundaries" in state else "mean and variance"
