"""The fields of a DeepLab2 config that we apply, as protobuf message types."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

LOSS_KEYS = (
    "semantic_loss",
    "center_loss",
    "regression_loss",
    "motion_loss",
    "next_regression_loss",
    "pq_style_loss",
    "mask_id_cross_entropy_loss",
    "instance_discrimination_loss",
    "depth_loss",
)

# A field's value is its default, which also gives its type, or the fields of its message.
LOSS = {"name": "", "weight": 1.0, "top_k_percent": 1.0}
SOLVER = {
    "training_number_of_steps": 60000,
    "optimizer": "adam",
    "learning_policy": "poly",
    "base_learning_rate": 1e-3,
    "poly_learning_power": 0.9,
    "poly_end_learning_rate": 0.0,
    "warmup_steps": 0,
    "weight_decay": 0.0,
    "adamw_weight_decay": 0.0,
    "use_gradient_clipping": False,
    "clip_gradient_norm": 10.0,
    "backbone_learning_rate_multiplier": 1.0,
    "use_sync_batchnorm": True,
    "batchnorm_momentum": 0.99,
    "batchnorm_epsilon": 0.001,
}
TRAINER = {
    "num_checkpoints_to_keep": 5,
    "save_checkpoints_steps": 1000,
    "save_summaries_steps": 1000,
    "steps_per_loop": 1000,
    "loss_options": dict.fromkeys(LOSS_KEYS, LOSS),
    "solver_options": SOLVER,
}
CONFIG: dict[str, dict[str, Any]] = {
    "trainer_options": TRAINER,
    "evaluator_options": {"eval_interval": 5000, "eval_steps": -1, "continuous_eval_timeout": -1},
    "train_dataset_options": {"batch_size": 32},
}

_Field = descriptor_pb2.FieldDescriptorProto
_TYPES = {
    bool: _Field.TYPE_BOOL,
    int: _Field.TYPE_INT64,
    float: _Field.TYPE_DOUBLE,
    str: _Field.TYPE_STRING,
}


def new_config() -> Any:
    """Returns an empty protobuf message with the fields of `CONFIG`."""
    file = descriptor_pb2.FileDescriptorProto(name="deeplab2.proto")
    _describe(file.message_type.add(name="Config"), CONFIG)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))()


def _describe(message: descriptor_pb2.DescriptorProto, fields: dict[str, Any]) -> None:
    """Adds the fields to a message's type, with a nested type for each dict."""
    for number, (name, default) in enumerate(fields.items(), 1):
        field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
        if isinstance(default, dict):
            field.type = _Field.TYPE_MESSAGE
            field.type_name = name.title()
            _describe(message.nested_type.add(name=name.title()), default)
        else:
            field.type = _TYPES[type(default)]
            field.default_value = str(default).lower()
