"""Many runs of one experiment, with settings that Optuna chooses.

`settings.Sweep` is what a gin file binds. The `Sweeper` (`sweeper`) first tries the config and each
value in its space (`rehearsal`). It then claims one trial after another from the `Study` (`study`),
which keeps them in Optuna's storage. Each trial is an ordinary run (`trial_process`), which asks
the sweeper after each evaluation whether it is pruned. `comparability` refuses to rank trials that
had other code or other data.

A process that has run TensorFlow cannot be forked. So the sweeper itself never runs it, and every
rehearsal and trial has a forked process of its own (`jobs.children`).
"""
