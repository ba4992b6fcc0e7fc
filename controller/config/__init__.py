"""Turns gin files into an Experiment, and traces each mistake to the line that made it.

`config_source.ConfigSource` is the way in. It works in three stages:

1. `script` reads the files and their includes, with no slow import. `syntax` explains what does
   not parse, and `deeplab2` translates a DeepLab2 config into the same bindings.
2. `imports` imports the modules that the script names. `relocation` finds those of a stored run.
3. `bindings` hands the values to gin, once `lookup` has found the configurable behind each name.

`origins` remembers where an Experiment's settings came from, so that a run can store them.
`remaking` makes the Experiment of an earlier launch again from what was stored.
"""
