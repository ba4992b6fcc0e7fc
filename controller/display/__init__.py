"""What a terminal or a notebook shows of a run. Nothing here affects the run itself.

- `console` prints the messages of the "epicycle" logger.
- `progress` shows the step, the pace and the metrics during training, from a thread of its own.
- `summary` says how a run stands, given the report of `records.status`.
- `tuning` shows what `tune` has found, with its plot.
- `notebook` draws the progress bar and the summary as HTML, for Jupyter.
- `inspection` renders the report of `--mode=inspect`, as text and with plots.
"""
