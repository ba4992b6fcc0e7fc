"""The command line, which works only through `controller.api`.

`main` is the entry point. It parses the arguments with `flags`, calls the API for the `--mode`,
and turns the outcome into an exit code. Four modes return a report, which is printed as JSON or
rendered as text by `status_report`, `plan_report`, `blame_report` or `compare_report`.

Nothing here imports TensorFlow, so `--help` and a mistake in a flag are answered at once.
"""
