"""Tells what a tensor of the step is computed from, whether the step is traced or runs eagerly."""

from collections.abc import Sequence

import tensorflow as tf

from controller.compat import eager_private, graphs
from controller.compat.eager_private import LoggedOp, tensor_id
from controller.types import Nest

_ADDING_OPS = ("Add", "AddN", "AddV2", "Cast", "Identity")


def sources_of(tensor: Nest, candidates: Sequence[tf.Tensor]) -> list[int]:
    """Returns the indices of those `candidates` that `tensor` is computed from."""
    if not tf.executing_eagerly():
        return graphs.sources_of(tensor, candidates)
    makers = _makers()
    indices = {tensor_id(candidate): index for index, candidate in enumerate(candidates)}
    found = []
    seen = {-1}
    pending = list(map(tensor_id, tf.nest.flatten(tensor, expand_composites=True)))
    while pending:
        ancestor = pending.pop()
        if ancestor in seen:
            continue
        seen.add(ancestor)
        if ancestor in indices:
            found.append(indices[ancestor])
        elif ancestor in makers:
            pending.extend(makers[ancestor].input_ids)
    return found


def terms_among(total: tf.Tensor, candidates: Sequence[tf.Tensor]) -> list[int]:
    """Returns the indices of those `candidates` that went into `total` by addition alone."""
    if not candidates:
        return []
    if tf.executing_eagerly():
        indices = {tensor_id(candidate): index for index, candidate in enumerate(candidates)}
        terms = _eager_terms_of(tensor_id(total), _makers())
    else:
        indices = {id(candidate): index for index, candidate in enumerate(candidates)}
        terms = list(map(id, graphs.terms_of(total)))
    return [indices[term] for term in terms if term in indices]


def _makers() -> dict[int, LoggedOp]:
    """Returns the op that made each tensor of the eager step so far, by the tensor's id."""
    return {output: op for op in eager_private.logged_ops() for output in op.output_ids}


def _eager_terms_of(total: int, makers: dict[int, LoggedOp]) -> list[int]:
    terms = [total]
    if total in makers and makers[total].type in _ADDING_OPS:
        for operand in makers[total].input_ids:
            terms.extend(_eager_terms_of(operand, makers))
    return terms
