"""Gives a model its values at step 0: by `Task.initialize`, and then by any warm start."""

import logging
from collections.abc import Collection

from controller.checkpoints.manifest import Checkpoint
from controller.checkpoints.tensors import TensorReader
from controller.checkpoints.warm_start import WarmStart
from controller.engine.model import adaptation, base_weights, scored_weights
from controller.engine.model.built_model import BuiltModel
from controller.engine.model.origin import ModelOrigin
from controller.engine.parts import ModelParts
from controller.errors import ConfigError
from controller.support import messages
from controller.task import overrides

_log = logging.getLogger("epicycle")


def start(built: BuiltModel, warm_start: WarmStart, checkpoint: Checkpoint | None) -> ModelOrigin:
    """Makes the model of step 0. `checkpoint` is the warm start's, if there is one."""
    with built.building():
        flags = _initialize(built)

        def initialize_again() -> None:
            nonlocal flags
            flags = _initialize(built)

        if checkpoint:
            saved = TensorReader.of(checkpoint)
            built.adopt_adapted(
                saved, lambda parts: _adapted_layers(built, parts, warm_start), initialize_again
            )
            _take_weights(built, warm_start, saved)
        built.make_variables()
        built.adaptations.refresh(built.parts())
    return ModelOrigin(
        warm_start=checkpoint.prefix if checkpoint else None,
        set_by_initialize=flags,
        base=base_weights.note(built.parts()),
    )


def _initialize(built: BuiltModel) -> dict[str, bool]:
    """Calls `Task.initialize`, and returns the `trainable` flags that it changed, by key."""
    if not overrides(built.task, "initialize"):
        return {}
    if not built.parts().blank_layers():  # The model cannot be called before it is adapted.
        built.make_all_variables()
    before = built.parts()
    old_flags = before.trainable()
    old_settings = before.settings()
    with built.inputs_following(), built.builder.replicas.scope():
        built.task.initialize(built.model)
    after = built.parts()

    lost = [
        key
        for key, value in after.settings().items()
        if old_settings.get(key, None if key.count("/") == 1 else value) is not value
    ]
    if lost:
        raise ConfigError(
            f"initialize changed {messages.some(lost, 'setting')}. No checkpoint holds that, "
            "so a restart, eval and export would differ, since they do not call it. Do so in "
            "build_model."
        )
    flags = after.trainable()
    # Setting a layer's flag sets those within it too, so all of those are recorded.
    changed = tuple(f"{key}/" for key, flag in flags.items() if flag != old_flags.get(key, True))
    return {key: flag for key, flag in flags.items() if f"{key}/".startswith(changed)}


def _adapted_layers(built: BuiltModel, parts: ModelParts, warm_start: WarmStart) -> Collection[str]:
    """Returns the paths of the layers that take their vocabularies from the warm start."""
    if warm_start.takes_all:  # Then the Task's pipelines must give the same ids too.
        return parts.adaptable
    paths = [path for path in parts.adaptable if path.startswith("model/")]
    return warm_start.wanted(built.with_layer_names(parts, paths))


def _take_weights(built: BuiltModel, warm_start: WarmStart, saved: TensorReader) -> None:
    """Loads the weights that the warm start chooses, as they were scored."""
    built.make_all_variables()
    parts = built.parts()
    weights = parts.model_weights()
    keys = [*weights, *(key for key in parts.adapted_tensors() if key.startswith("model/"))]
    chosen = warm_start.choose(saved, built.with_layer_names(parts, keys))
    chosen_weights = {key: variable for key, variable in weights.items() if key in chosen}
    remedy = built.adaptations.explanation + "Leave such variables out with WarmStart.exclude."
    saved.load(chosen_weights, remedy=remedy)
    warm_start.report(saved, keys, chosen)
    built.adaptations.take(parts, saved, _adapted_layers(built, parts, warm_start))
    adaptation.require_same_ids(parts, saved, chosen, built.builder.data.acceptance)

    has_same_weights = chosen == set(keys) and not parts.unknown_keys(saved.shapes)
    if has_same_weights:
        _warn_of_other_outputs(built, saved)
    scored_weights.put_in(chosen_weights, [saved])


def _warn_of_other_outputs(built: BuiltModel, saved: TensorReader) -> None:
    difference = built.new_probe().difference_from(saved, is_warm_start=True)
    if difference:
        _log.warning(
            "The model is not the one that %s recorded: %s. It begins with those weights all "
            "the same.",
            saved.prefix,
            difference,
        )
