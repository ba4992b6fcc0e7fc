"""Lets `history.run` take a call's steps again, and lets a call begin as a fork of another.

No config can make a script's model again. So a replay borrows the model itself (`loan`), as it was
compiled for the call (`model_setup`), and reads the call's own data (`first_data`). It starts from
a checkpoint of the call, or from the one that `beginnings` saved before its first step.

`call_history` gives the engine's replayer all that, with the records of this call alone, and
`experiment` builds its trainer. `forks` copies a step into another run directory.
"""
