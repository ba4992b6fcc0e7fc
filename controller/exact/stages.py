"""Makes a tf.data pipeline again, so that it gives the same batches each time that it is run.

Only a stage that needs it is made again, and then those after it. The ones before it are the user's
own objects, so their data is not copied and their caches stay filled.
"""

import collections
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator

import tensorflow as tf

from controller.compat import graphs, tf_data_private, tf_private
from controller.exact import captured, functions, loaders
from controller.exact.identities import DrawNumbers

_log = logging.getLogger("epicycle")

_MAPPING = ("FlatMap", "Interleave", "Map", "MapAndBatch", "Scan")
_SELECTING = ("Filter", "TakeWhile")
_GROUPING = ("GroupByReducer", "GroupByWindow")
_CUTTING = ("Shard", "Skip", "Take", "Window")
_REPEATING = ("Repeat", "ShuffleAndRepeat")
_IN_ORDER = {"deterministic": True, "sloppy": False}


def made_exact(
    dataset: tf.data.Dataset,
    *,
    seed: object,
    keeps_order: bool = True,
    is_afresh: bool = False,
    is_for_training: bool = False,
) -> tf.data.Dataset:
    """Returns a pipeline whose draws and order follow from `seed`, and differ in each pass.

    Args:
      seed: Any plain values.
      keeps_order: Whether to overrule `deterministic=False`.
      is_afresh: Whether seeded shuffles begin at their first pass, whoever has read them before.
      is_for_training: Whether it is the pipeline that is trained on.
    """
    numbers = DrawNumbers(lasting_key=_as_seed(seed), is_for_training=is_for_training)
    try:
        with tf_private.with_global_seed(None), tf.device("cpu:0"):
            rebuilder = _Rebuilder(
                dataset, numbers, seed=seed, keeps_order=keeps_order, is_afresh=is_afresh
            )
            exact = rebuilder.stage_for(dataset)
    except tf_data_private.CannotRebuild as error:
        _log.info("The pipeline is read as it is, since it has a stage of the kind %s.", error)
        return dataset
    if keeps_order and exact.options().deterministic is False:
        options = tf.data.Options()
        options.deterministic = True
        exact = exact.with_options(options)
    return exact


class _Rebuilder:
    """Makes the stages of one pipeline again, each only once."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        numbers: DrawNumbers,
        *,
        seed: object,
        keeps_order: bool,
        is_afresh: bool,
    ) -> None:
        self._seed = seed
        self._keeps_order = keeps_order
        self._is_afresh = is_afresh
        self._numbers = numbers
        self._called_once = _ids_of_stages_called_once(dataset)
        self._cut = _ids_up_to(dataset, _may_cut)
        self._filtered = _ids_up_to(dataset, _may_filter)
        self._made = {id(stage): stage for stage in _stages_that_fix_a_split(dataset)}
        self._seeds_given = 0
        self._seeds_of_loaders: dict[int, tuple[int, int]] = {}  # By the id of a loader's shuffle.
        self._fix_order_of_loaders(dataset)

    def stage_for(self, stage: tf.data.Dataset) -> tf.data.Dataset:
        """Returns what takes a stage's place, which is the stage itself if it is exact already."""
        pending = [stage]  # A long chain of `concatenate` is too deep for recursion.
        while pending:
            last = pending[-1]
            inner = tf_data_private.unwrapped(last)
            if id(last) in self._made:
                pending.pop()
            elif earlier := self._inputs_not_made(inner):
                pending += reversed(earlier)
            elif (made := self._make(inner)) is inner:
                self._made[id(last)] = last
            else:
                self._made[id(last)] = tf_data_private.with_spec(made, last.element_spec)
        return self._made[id(stage)]

    def _fix_order_of_loaders(self, dataset: tf.data.Dataset) -> None:
        """Gives each of Keras's loaders that drew its seed new sources, and new seeds."""
        stages = tf_data_private.stages_in(dataset)
        kinds = list(map(tf_data_private.kind_of, stages))
        if not {*_CUTTING, *_SELECTING}.isdisjoint(kinds):  # The rest may be another split.
            return
        # Loaders with one seed, as of images and of their masks, must stay in step.
        shuffles_by_seeds = collections.defaultdict(list)
        for stage, kind in zip(stages, kinds, strict=True):
            if kind == "Shuffle":
                shuffles_by_seeds[tf_data_private.seeds_of(stage)].append(stage)
        for shuffles in shuffles_by_seeds.values():
            seed = _as_seed((self._seed, len(self._seeds_of_loaders)))
            sources = [loaders.sources_in_fixed_order(shuffle, seed) for shuffle in shuffles]
            if not all(sources):
                continue
            for shuffle, replacements in zip(shuffles, sources, strict=True):
                self._made |= replacements
                self._seeds_of_loaders[id(shuffle)] = (seed, 1)

    def _inputs_not_made(self, stage: tf.data.Dataset) -> list[tf.data.Dataset]:
        return [each for each in tf_data_private.inputs_of(stage) if id(each) not in self._made]

    def _make(self, stage: tf.data.Dataset) -> tf.data.Dataset:
        inputs = tf_data_private.inputs_of(stage)
        is_new = [self.stage_for(earlier) is not earlier for earlier in inputs]
        kind = tf_data_private.kind_of(stage)
        if tf_data_private.holds_datasets(stage) or (kind in _GROUPING and _draws(stage)):
            return self._made_in_a_function(stage)
        is_keyed = kind in (*_MAPPING, *_SELECTING) and _draws(stage)
        seeds = self._seeds_of_loaders.get(id(stage)) or tf_data_private.seeds_of(stage)
        needs_order = self._keeps_order and not is_keyed and tf_data_private.is_unordered(stage)
        needs_seeds = seeds == (0, 0) or kind == "ShuffleAndRepeat"
        needs_seeds |= self._is_afresh and tf_data_private.changes_each_epoch(stage)
        if not (any(is_new) or is_keyed or needs_order or needs_seeds):
            return stage

        changes: dict[str, object] = dict(_IN_ORDER) if self._keeps_order else {}
        global_seed = None
        if seeds is not None:
            global_seed, changes["seed"] = self._new_seeds() if seeds == (0, 0) else seeds
        with tf_private.with_global_seed(global_seed):
            made = tf_data_private.rebuilt(
                stage,
                new_input=self._with_keys if is_keyed else self.stage_for,
                run=self._runner_for(stage),
                is_keyed=is_keyed,
                changes=changes,
            )
        return made.map(functions.without_key) if is_keyed and kind in _SELECTING else made

    def _made_in_a_function(self, stage: tf.data.Dataset) -> tf.data.Dataset:
        """Makes a stage anew for each pass, within a function, whose copy then draws by a key."""
        inputs = list(map(self.stage_for, tf_data_private.inputs_of(stage)))
        run = self._runner_for(stage)

        def make(*given: tf.data.Dataset) -> tf.data.Dataset:
            if not given:  # The function then captures it.
                return stage
            return tf_data_private.rebuilt(
                stage, new_input=lambda _: given[0], run=run, is_keyed=False, changes={}
            )

        specs = map(tf.data.DatasetSpec.from_value, inputs)
        function = tf.function(make, autograph=False).get_concrete_function(*specs)
        if not functions.draws(function):
            return stage

        @tf.autograph.experimental.do_not_convert
        def for_key(key: tf.Tensor) -> tf.data.Dataset:
            (made,) = run(function, list(map(tf.data.experimental.to_variant, inputs)), key)
            return tf.data.experimental.from_variant(made, stage.element_spec)

        made = self._keys().take(1).flat_map(for_key).with_options(stage.options())
        return tf_data_private.also_reading(made, inputs)

    def _runner_for(self, stage: tf.data.Dataset) -> tf_data_private.FunctionRunner:
        """Returns what traces the copies of a stage's functions."""
        return functools.partial(
            functions.run,
            numbers=self._numbers,
            is_called_once=id(stage) in self._called_once,
            is_cut=id(stage) in self._cut,
            is_filtered=id(stage) in self._filtered,
        )

    def _with_keys(self, stage: tf.data.Dataset) -> tf.data.Dataset:
        return tf.data.Dataset.zip(self.stage_for(stage), self._keys())

    def _keys(self) -> tf.data.Dataset:
        """Returns endless keys. The nth key of a pass is the same for every stage."""
        return tf.data.Dataset.random(_as_seed(self._seed), rerandomize_each_iteration=True)

    def _new_seeds(self) -> tuple[int, int]:
        self._seeds_given += 1
        return _as_seed(self._seed), self._seeds_given


def _ids_of_stages_called_once(dataset: tf.data.Dataset) -> set[int]:
    """Returns the ids of the stages whose function gets one element in a whole launch.

    Such a stage follows `from_tensors`, as that of `from_generator` does. A `cache` follows it,
    with no `repeat` between the two.
    """
    stages = tf_data_private.stages_in(dataset)
    pending = [stage for stage in stages if tf_data_private.kind_of(stage) == "Cache"]
    seen = set()
    found = set()
    while pending:
        stage = tf_data_private.unwrapped(pending.pop())
        if id(stage) in seen or tf_data_private.kind_of(stage) in _REPEATING:
            continue
        seen.add(id(stage))
        inputs = list(map(tf_data_private.unwrapped, tf_data_private.inputs_of(stage)))
        if list(map(tf_data_private.kind_of, inputs)) == ["Tensor"]:
            found.add(id(stage))
        pending += inputs
    return found


def _ids_up_to(dataset: tf.data.Dataset, is_wanted: Callable[[tf.data.Dataset], bool]) -> set[int]:
    """Returns the ids of the wanted stages, and of those that come before one."""
    return {
        id(tf_data_private.unwrapped(stage))
        for wanted in filter(is_wanted, tf_data_private.stages_in(dataset))
        for stage in tf_data_private.stages_in(wanted)
    }


def _may_cut(stage: tf.data.Dataset) -> bool:
    """Returns whether a stage, or a data set in its function, may take a part by place."""
    kind = tf_data_private.kind_of(stage)
    if kind in _SELECTING:  # `enumerate` is a Zip.
        return "Zip" in map(tf_data_private.kind_of, tf_data_private.stages_in(stage))
    op_types = graphs.ops_in(*tf_data_private.own_functions(stage))
    return kind in _CUTTING or captured.cuts_by_place(op_types)


def _may_filter(stage: tf.data.Dataset) -> bool:
    """Returns whether a stage, or a data set in its function, may take a part by value."""
    op_types = graphs.ops_in(*tf_data_private.own_functions(stage))
    return tf_data_private.kind_of(stage) == "Filter" or "FilterDataset" in op_types


def _stages_that_fix_a_split(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields the stages whose order cannot be had again, and from which a part is taken.

    Such are a shuffle with no seed that keeps one order, and a cache of a random order. The other
    splits are taken from the same object, so another order would deal their examples into training.
    So would other draws in a cache that is filtered, since the filter may read them.
    """
    # With each stage goes whether a later one cuts by place, and whether a later one selects.
    pending = [(dataset, False, False)]
    while pending:
        stage, is_cut, is_filtered = pending.pop()
        stage = tf_data_private.unwrapped(stage)
        if (is_cut and _has_one_unknown_order(stage)) or (is_filtered and _caches_draws(stage)):
            yield stage
            continue
        kind = tf_data_private.kind_of(stage)
        is_filtered_by_place = is_filtered and kind == "Zip"  # `enumerate` is one.
        is_cut = is_cut or kind in _CUTTING or is_filtered_by_place
        is_filtered = is_filtered or kind in _SELECTING
        pending += [(earlier, is_cut, is_filtered) for earlier in tf_data_private.inputs_of(stage)]


def _has_one_unknown_order(stage: tf.data.Dataset) -> bool:
    if tf_data_private.kind_of(stage) == "Cache":
        return any(map(_may_choose_at_random, tf_data_private.stages_in(stage)))
    has_no_seed = tf_data_private.seeds_of(stage) == (0, 0)
    return has_no_seed and not tf_data_private.changes_each_epoch(stage)


def _caches_draws(stage: tf.data.Dataset) -> bool:
    """Returns whether it is a cache of what TensorFlow's random ops have drawn."""
    if tf_data_private.kind_of(stage) != "Cache":
        return False
    op_types = graphs.ops_in(*tf_data_private.functions_in(stage))
    return not op_types.isdisjoint(graphs.STATEFUL_RANDOM_OPS)


def _may_choose_at_random(stage: tf.data.Dataset) -> bool:
    """Returns whether its draws may decide which example comes when, as those of a map do not."""
    if tf_data_private.seeds_of(stage) is not None:
        return True
    return tf_data_private.kind_of(stage) != "Map" and _draws(stage)


def _draws(stage: tf.data.Dataset) -> bool:
    return any(map(functions.draws, tf_data_private.own_functions(stage)))


def _as_seed(values: object) -> int:
    """Returns a positive 30-bit seed, since TensorFlow keeps only 31 bits of one."""
    digest = hashlib.blake2b(repr(values).encode(), digest_size=4).digest()
    return int.from_bytes(digest) // 4 + 1
