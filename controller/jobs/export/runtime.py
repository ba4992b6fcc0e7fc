"""An export that has been loaded again, by the library that its users will run it with."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from controller.solver import steps
from controller.types import Nest

# Takes a batch of features, and returns the model's outputs as `flat_outputs` lists them.
Call: TypeAlias = Callable[[Nest], Sequence[Nest]]


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """An input or an output of an export. A size that may vary is None."""

    name: str
    dtype: str
    shape: list[int | None] | None

    @classmethod
    def of(cls, name: str, spec: tf.TypeSpec | tf.Tensor) -> "TensorInfo":
        shape = None if spec.shape.rank is None else spec.shape.as_list()
        return cls(name=name, dtype=spec.dtype.name, shape=shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime:
    """What a format's `write` returns.

    Attributes:
      name: The library that has loaded the export, and its version.
      call: Runs the export. It is None if the export does not take the features.
      inputs, outputs: The export's own names for them. By default they are the model's.
      quantised: What it holds as 8-bit integers, if anything. Then it is judged by its score,
        since its outputs are not the model's.
      advice: A sentence that tells the user how to load it.
    """

    name: str
    call: Call | None
    inputs: Sequence[TensorInfo] | None = None
    outputs: Sequence[TensorInfo] | None = None
    quantised: str | None = None
    advice: str = ""


def flat_outputs(outputs: Nest) -> list[Nest]:
    """Returns a model's outputs in full precision, in the order that a SavedModel gives them."""
    return leaves_of(steps.for_serving(outputs))


def leaves_of(nest: Nest) -> list[Nest]:
    """Returns the tensors or specs of a nest, without any None."""
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def names_in(nest: Nest, default: str) -> list[str]:
    """Returns a name for each of a nest's `leaves_of`, made of the keys that lead to it.

    Args:
      default: The name of a lone tensor. Those of a list are numbered after it.
    """
    if isinstance(nest, Mapping):
        return [name for key in sorted(nest) for name in names_in(nest[key], str(key))]
    if isinstance(nest, list | tuple):
        numbered = (names_in(item, f"{default}_{index}") for index, item in enumerate(nest))
        return [name for names in numbered for name in names]
    return [] if nest is None else [default]


def describe(nest: Nest, default: str) -> list[TensorInfo]:
    """Describes the tensors or specs of a nest. `default` is as for `names_in`."""
    return list(map(TensorInfo.of, names_in(nest, default), leaves_of(nest)))
