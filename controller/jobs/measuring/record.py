"""What was measured of one step, in NumPy's arrays. It holds examples, so it is never stored."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence

import numpy as np


class Activation(enum.Enum):
    """The kinds of activation whose units can get stuck."""

    RECTIFIER = enum.auto()
    SIGMOID = enum.auto()
    TANH = enum.auto()
    SOFTMAX = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerInfo:
    """A layer, or whatever else holds weights.

    Attributes:
      path: Its place in the model, as in a checkpoint's keys.
      name: The name that the user gave it, or else its class's.
      kind: Its class's name.
      keys: Those of its own floating-point variables.
      unit_axis: The axis of its outputs along which its units lie.
      backbone: The path of the library's ready-made network that it is a part of, if any.
    """

    path: str
    name: str
    kind: str
    keys: Sequence[str] = ()
    activation: Activation = Activation.OTHER
    unit_axis: int = -1
    backbone: str | None = None

    @property
    def label(self) -> str:
        return f"{self.path} ({self.name})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """One tensor that a layer gave. A layer that is called again, or in a loop, gives several.

    Attributes:
      site: Numbers the places in the step where a tensor is given.
      is_main: Whether it is the first of the tensors that the call gave.
      dtype: The name of the type that it was computed in.
    """

    layer: LayerInfo
    values: np.ndarray
    site: int
    is_main: bool
    dtype: str


OnOutput = Callable[[Output], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rate:
    """An optimizer's learning rate.

    Attributes:
      value: The rate in this step.
      peak: The highest rate of its schedule, or `value` if it has none.
      keys: Those of the variables that it updates.
    """

    value: float
    peak: float
    keys: frozenset[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepRecord:
    """One step, from its batch to its update. Variables go by their keys in a checkpoint.

    Attributes:
      batch: Each tensor of the batch, by a name such as "features" or "labels".
      draws: The state that each random generator had, of those that the step drew from.
      layers: Those that were called, in the order in which they returned, and then the rest.
      heads: The paths of the layers that give a model's final outputs.
      loss_after: The loss on the same batch after the update, if that says how good the update was.
      trainable: The variables that are meant to train in this step.
      connected: The variables for which the step gives an optimizer a gradient, in any branch.
      gradients: Those of the whole batch's loss, before weight decay and clipping.
      before, after: The floating-point weights.
      has_failed: Whether the run diverged in this step, or took it back.
    """

    step: int
    batch: Mapping[str, np.ndarray]
    draws: Mapping[str, np.ndarray]
    rates: Sequence[Rate]
    layers: Sequence[LayerInfo]
    heads: frozenset[str]
    loss: float
    loss_after: float | None
    trainable: frozenset[str]
    connected: frozenset[str]
    gradients: Mapping[str, np.ndarray]
    before: Mapping[str, np.ndarray]
    after: Mapping[str, np.ndarray]
    has_failed: bool

    def update(self, key: str) -> np.ndarray:
        """Returns what the step added to a variable."""
        return np.subtract(self.after[key], self.before[key], dtype=np.float64)


def norm(*arrays: np.ndarray) -> float:
    """Returns the Euclidean norm of all the arrays' values together."""
    return float(np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays)))
