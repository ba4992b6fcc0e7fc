"""The export formats that another library than TensorFlow runs.

`litert`, `litert_int8` and `onnx_file` each hand a `flat_function` of the model to the converter of
the format's makers, and load the result in their runtime.
"""
