"""Scores a model on a split, and predicts for each of its examples.

A `scorer` builds an `evaluator` for each split, beside a trainer or around a checkpoint. The
evaluator traces the validation step once, and then makes each pass in one of three ways:

- By itself, one batch a call, when Python has to see each batch or the split is short.
- Through `multi_batch`, which scores many batches in a call, with XLA where that pays.
- Through `distributed`, which shares the batches among workers, each with a `device_pool`.

Each way yields its count of batches to `eval_progress`, which reports on a long pass and ends an
endless one. `predictor` traces the function that gives each example's outputs and loss.
"""
