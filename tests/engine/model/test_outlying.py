"""How a network outside the model is compared in a script with no seed."""

import types

import keras
import numpy as np
import pytest
import tf_keras

from controller.compat.variables import tf_variable
from controller.engine.model import outlying
from controller.records.provenance import Provenance


def record_of(teacher):
    variables = map(tf_variable, teacher.weights)
    found = outlying.of_data(variables, types.SimpleNamespace(saved={}), is_seeded=False)
    return Provenance(outside_matrices={"a teacher": found.matrices})


def teacher_with(library, kernel=None):
    teacher = library.Sequential([library.Input((4,)), library.layers.Dense(4, use_bias=False)])
    if kernel is not None:
        teacher.set_weights([kernel])
    return teacher


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_its_kernels_count_unless_they_were_drawn(library):
    def changes(now, then):
        return record_of(teacher_with(library, now)).changes_from(record_of(then))

    assert not changes(None, teacher_with(library))
    assert not changes(np.eye(4), teacher_with(library, np.eye(4)))
    assert changes(2 * np.eye(4), teacher_with(library, np.eye(4)))
    assert changes(np.eye(4), teacher_with(library))


def test_it_may_be_loaded_with_draws_that_training_left_alone():
    trained = teacher_with(keras)
    (kernel,) = trained.get_weights()
    kernel[0] = 1
    trained.set_weights([kernel])
    assert not record_of(teacher_with(keras, kernel)).changes_from(record_of(trained))
