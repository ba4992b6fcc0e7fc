"""TensorFlow's libraries call the C library through a table that can be changed."""

import ctypes
from pathlib import Path

import tensorflow as tf

from controller.cluster import linking_private


def test_tensorflow_calls_a_replacement_within_the_block_only():
    calls = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_uint)
    def mkdir(path, mode):
        calls.append(path)
        return 0

    with linking_private.replacing("mkdir", ctypes.cast(mkdir, ctypes.c_void_p).value) as count:
        tf.io.gfile.mkdir("within")
        Path("by_python").mkdir()
    tf.io.gfile.mkdir("after")
    assert count and calls == [b"within"]
    assert sorted(path.name for path in Path().iterdir()) == ["after", "by_python"]
