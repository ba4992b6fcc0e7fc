"""Names at launch the ops of a step that a GPU cannot run with deterministic kernels.

TensorFlow would say so only at the first step, and of one op at a time. The tables follow the
checks in its GPU kernels.
"""

import logging
from collections.abc import Iterator

import tensorflow as tf

from controller.compat import functions_private, graphs, tf_private
from controller.errors import ConfigError
from controller.types import ConcreteFunction

_log = logging.getLogger("epicycle")

_FROZEN_BATCH_NORM = "the gradient of a frozen, fused batch norm"
# By the type of each op that is refused, what puts it in a step.
_REFUSED = {
    "AdjustContrastv2": "tf.image.adjust_contrast or random_contrast",
    "Bincount": "tf.math.bincount",
    "CropAndResizeGradBoxes": "the gradient of tf.image.crop_and_resize",
    "CropAndResizeGradImage": "the gradient of tf.image.crop_and_resize",
    "DenseBincount": "tf.math.bincount, as in CategoryEncoding",
    "Dilation2DBackpropFilter": "the gradient of tf.nn.dilation2d",
    "Dilation2DBackpropInput": "the gradient of tf.nn.dilation2d",
    "FakeQuantWithMinMaxVarsGradient": "the gradient of fake quantization",
    "FakeQuantWithMinMaxVarsPerChannelGradient": "the gradient of fake quantization",
    "FusedBatchNormGrad": _FROZEN_BATCH_NORM,
    "FusedBatchNormGradV2": _FROZEN_BATCH_NORM,
    "FusedBatchNormGradV3": _FROZEN_BATCH_NORM,
    "MaxPoolGradWithArgmax": "the gradient of tf.nn.max_pool_with_argmax",
    "ResizeNearestNeighborGrad": "the gradient of nearest-neighbour resizing, as in UpSampling2D",
    "SoftmaxCrossEntropyWithLogits": "a raw op; the function in tf.nn does without it",
    "SparseSoftmaxCrossEntropyWithLogits": "a raw op; the function in tf.nn does without it",
    "SparseTensorDenseMatMul": "a product with a sparse tensor",
    "Svd": "tf.linalg.svd of one column",
}
# The types of op that copy their tensor to the host and back begin with these.
_ON_THE_HOST = ("ResourceScatter", "ScatterNd", "TensorScatter")


def check(step: ConcreteFunction) -> None:
    """Raises if a GPU would refuse any of the step's ops, and warns of those that become slow."""
    ops = list(_ops_for_gpu(step.graph))
    if refused := sorted({op.type for op in ops if _is_refused(op)}):
        lines = "".join(f"\n  {op_type}: {_REFUSED[op_type]}" for op_type in refused)
        raise ConfigError(
            f"A GPU has no deterministic kernel for these ops of the training step:{lines}\n"
            "Do without them, or leave Experiment.deterministic off.",
            setting="Experiment.deterministic",
        )
    if slow := sorted({op.type for op in ops if op.type.startswith(_ON_THE_HOST)}):
        _log.warning(
            "To be deterministic, the GPU hands the step's %s to the host, which is slow.",
            ", ".join(slow),
        )


def _ops_for_gpu(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Yields the ops that run in a function and its callees, apart from those put on the CPU."""
    for op in graphs.ops_that_run(graph.get_operations(), graph.outputs):
        if tf.DeviceSpec.from_string(op.device).device_type == "CPU":
            continue
        yield op
        for name in tf_private.functions_named_by(op):
            yield from _ops_for_gpu(tf_private.graph_of_function(op, name))


def _is_refused(op: tf.Operation) -> bool:
    if op.type not in _REFUSED or not functions_private.has_gpu_kernel(op):
        return False
    if op.type.startswith("FusedBatchNormGrad"):
        return not op.get_attr("is_training")
    if op.type == "Svd":
        return op.inputs[0].shape[-1] == 1
    return True
