"""Short digests that tell whether code or data is what it was in an earlier launch.

`graphs` digests what a traced function computes, and `python_code` what untraced code does.
`inputs` digests a split: it finds the examples, and hashes them into a `DataFingerprint`.
None of them depends on a name, a comment, a folder's place or the order of the examples.
"""
