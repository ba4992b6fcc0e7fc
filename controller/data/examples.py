"""Turns one example, as a library or a user's class returns it, into arrays that fit a batch."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from controller.data import columns
from controller.types import Nest

# The place of a value in an example is the keys and the positions that lead to it.
Place = tuple[str | int, ...]


class Unfit(Exception):
    """An example cannot be part of a batch. The message follows "Cannot read example 3:"."""


@dataclasses.dataclass
class _Seen:
    """What has been seen at one place of some examples.

    Attributes:
      dtypes, shapes: Of the values that are not empty.
      has_empty: Whether one was an empty list, which tells neither its type nor its other axes.
      modes: Of the images.
    """

    dtypes: set[np.dtype] = dataclasses.field(default_factory=set)
    shapes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    has_empty: bool = False
    modes: set[str] = dataclasses.field(default_factory=set)

    @property
    def is_made_rgb(self) -> bool:
        """Whether these are photographs, among which a grey or a CMYK one is common."""
        return self.modes != {"RGBA"} and any(Image.getmodebands(mode) > 2 for mode in self.modes)

    def spec(self) -> tf.TensorSpec:
        if self.is_made_rgb:
            return _common_spec(np.dtype(np.uint8), [(*shape[:2], 3) for shape in self.shapes])
        shapes = list(self.shapes)
        if self.has_empty:
            shapes.append((0, *shapes[0][1:]) if shapes else (0,))
        return _common_spec(np.result_type(*self.dtypes or [np.float32]), shapes)


class ExampleSurvey:
    """Finds the structure, the types and the shapes that some examples have in common."""

    def __init__(self, first: object) -> None:
        self._is_list_of_parts = _is_list_of_parts(first)
        self._structure = _structure_of(self._with_parts_in_a_tuple(first))
        self.is_single_value = self._structure is None
        self._places = [place for place, _ in _values(self._structure)]
        self._seen: dict[Place, _Seen] = collections.defaultdict(_Seen)
        if not self._places:
            raise Unfit("it is empty.")

    def add(self, example: object) -> None:
        for place, value in self.values_of(example):
            seen = self._seen[place]
            array = _to_array(value, place)
            if array.shape == (0,):
                seen.has_empty = True
                continue
            if isinstance(value, Image.Image):
                seen.modes.add(value.mode)
            if array.dtype not in seen.dtypes or array.shape not in seen.shapes:
                _require_like(array, seen, place)
                seen.dtypes.add(array.dtype)
                seen.shapes.add(array.shape)

    def converter(self) -> "ExampleConverter":
        seen = [self._seen[place] for place in self._places]
        return ExampleConverter(
            survey=self,
            specs=tf.nest.pack_sequence_as(self._structure, [each.spec() for each in seen]),
            are_made_rgb=[each.is_made_rgb for each in seen],
        )

    def values_of(self, example: object) -> list[tuple[Place, object]]:
        """Returns an example's values, which must be in the places of the first example's."""
        values = list(_values(self._with_parts_in_a_tuple(example)))
        places = [place for place, _ in values]
        if places != self._places:
            raise Unfit(f"it has {_name_all(places)}, where others have {_name_all(self._places)}.")
        return values

    def _with_parts_in_a_tuple(self, example: object) -> object:
        return tuple(example) if self._is_list_of_parts and isinstance(example, list) else example


class ExampleConverter:
    """Gives each example the types and the shapes that a survey found.

    Attributes:
      specs: A nest with a `tf.TensorSpec` for each value. An axis that varies has no size.
    """

    def __init__(self, survey: ExampleSurvey, specs: Nest, are_made_rgb: Sequence[bool]) -> None:
        self.specs = specs
        self._survey = survey
        self._wanted = [
            (np.dtype(spec.dtype.as_numpy_dtype), tuple(spec.shape), is_made_rgb)
            for spec, is_made_rgb in zip(tf.nest.flatten(specs), are_made_rgb, strict=True)
        ]

    def __call__(self, example: object) -> list[np.ndarray]:
        """Returns new arrays, since a data set may fill the same buffer for each example."""
        arrays = []
        values = self._survey.values_of(example)
        for (place, value), (dtype, shape, is_made_rgb) in zip(values, self._wanted, strict=True):
            if is_made_rgb and isinstance(value, Image.Image):
                value = value.convert("RGB")
            array = _with_shape(_to_array(value, place), shape, place)
            arrays.append(_with_type(array, dtype, place))
        return arrays


def _parts(value: object) -> dict[str | int, object] | None:
    """Returns the parts of a dict, a tuple or a row of a compound array, in `tf.nest`'s order."""
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return {key: value[key] for key in sorted(value)}
    if isinstance(value, np.void) and value.dtype.names:
        return {name: value[name] for name in sorted(value.dtype.names)}
    return None


def _values(example: object, place: Place = ()) -> Iterator[tuple[Place, object]]:
    parts = _parts(example)
    if parts is None:
        yield place, example
        return
    for key, part in parts.items():
        yield from _values(part, (*place, key))


def _structure_of(example: object) -> Nest:
    """Returns plain tuples and dicts that nest as the example does, with None for each value."""
    parts = _parts(example)
    if parts is None:
        return None
    inner = {key: _structure_of(part) for key, part in parts.items()}
    return tuple(inner.values()) if isinstance(example, tuple) else inner


def _is_list_of_parts(example: object) -> bool:
    """Returns whether it is a list like `[image, label]`, as opposed to a list of like items."""
    if not isinstance(example, list):
        return False

    def kind(item: object) -> object:
        if isinstance(item, int | float | np.number | None):
            return "number"
        return type(item), str(getattr(item, "shape", "")), str(getattr(item, "dtype", ""))

    return len(set(map(kind, example))) > 1


def _to_array(value: object, place: Place) -> np.ndarray:
    """Returns an array of numbers, or an array of objects that are all bytes."""
    if value is None:  # It is a missing number, as in pandas.
        return np.asarray(np.float32(np.nan))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str | bytes):
        return np.array(_encoded(value), object)
    try:
        if hasattr(value, "detach"):  # NumPy refuses a PyTorch tensor that has a gradient.
            value = value.detach().cpu()
        array = np.asarray(value)
        if array.dtype.kind in "biufc" or array.dtype == tf.bfloat16.as_numpy_dtype:
            return array
        # NumPy's own text loses any zero bytes at its end, and takes in numbers.
        array = np.asarray(value, object) if array.dtype.kind in "SU" else array
        if array.size and not _is_cell(array.flat[0]):
            raise TypeError(f"{type(array.flat[0]).__name__} is neither a number nor text")
        array = columns.to_array(array, "value")
    except (ValueError, TypeError) as error:
        raise Unfit(
            f"{_name(place)} cannot be an array: {str(error).rstrip('.')}. Convert it, or leave "
            "it out."
        ) from error
    if array.dtype != object:
        return array
    return np.array([_encoded(cell) for cell in array.flat], object).reshape(array.shape)


def _is_cell(item: object) -> bool:
    return isinstance(item, str | bytes | int | float | np.number | None)


def _encoded(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def _require_like(array: np.ndarray, seen: _Seen, place: Place) -> None:
    """Raises `Unfit` unless one spec can describe both the array and what has been seen."""
    if not seen.dtypes:
        return
    dtype = next(iter(seen.dtypes))
    shape = next(iter(seen.shapes))
    if array.dtype.hasobject != dtype.hasobject:
        raise _type_error(array, dtype, place)
    if array.ndim != len(shape) and not seen.modes:
        raise _shape_error(array, shape, place)


def _common_spec(dtype: np.dtype, shapes: Sequence[tuple[int, ...]]) -> tf.TensorSpec:
    sizes = map(set, zip(*shapes, strict=False))
    shape = [options.pop() if len(options) == 1 else None for options in sizes]
    return tf.TensorSpec(shape, tf.string if dtype.hasobject else columns.computed_dtype(dtype))


def _with_shape(array: np.ndarray, shape: tuple[int | None, ...], place: Place) -> np.ndarray:
    if array.shape == shape:
        return array
    if array.shape == (0,) and shape:
        array = array.reshape(0, *(size or 0 for size in shape[1:]))
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or any(wanted not in (None, size) for size, wanted in sizes):
        raise _shape_error(array, shape, place)
    return array


def _with_type(array: np.ndarray, dtype: np.dtype, place: Place) -> np.ndarray:
    """Returns a copy of that type. Only a float may lose precision."""
    if array.dtype == dtype or not array.size:
        return array.astype(dtype)
    if array.dtype.hasobject or dtype.hasobject:
        raise _type_error(array, dtype, place)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "biu" and not np.array_equal(converted, array):
        raise _type_error(array, dtype, place)
    return converted


def _shape_error(array: np.ndarray, shape: tuple[int | None, ...], place: Place) -> Unfit:
    return Unfit(
        f"{_name(place)} has the shape {array.shape}, where others have {shape}. Pad or resize it "
        "in the data set itself."
    )


def _type_error(array: np.ndarray, dtype: np.dtype, place: Place) -> Unfit:
    found = "text" if array.dtype.hasobject else array.dtype.name
    if array.dtype.kind == "f" and np.isnan(array).all():
        found = "missing"
    usual = "text" if dtype.hasobject else dtype.name
    return Unfit(f"{_name(place)} is {found}, where others have {usual}. Give them all one type.")


def _name(place: Place) -> str:
    return "its " + "".join(f"[{key!r}]" for key in place) if place else "it"


def _name_all(places: Sequence[Place]) -> str:
    names = ("".join(f"[{key!r}]" for key in place) or "a single value" for place in places)
    return ", ".join(names) or "nothing"
