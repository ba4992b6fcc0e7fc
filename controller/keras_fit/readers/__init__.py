"""Reads each kind of data that `Model.fit` takes, in the order in which Keras reads it.

`array_epochs` reads arrays, `py_datasets` a PyDataset, `generators` a Python generator, and
`torch_loaders` PyTorch's DataLoader.

`endings` lets the loop see where data of unknown length ends, and `layout` works out what that
means for a call's epochs. `shares` gives each worker its rows of a batch. `wrapper` is the base of
the readers that change another's batches, and `sparse` converts SciPy's matrices.
"""
