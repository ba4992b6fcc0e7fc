"""Where files are kept when their path is a URL. `support.files` is the way in.

`base.Storage` is the interface, and `registry` picks one of its three kinds for a path:

- `gfile` serves the schemes that TensorFlow knows, such as `ram://`.
- `bucket` serves `s3://` and `gs://`. Each call waits for the store.
- `mirror` serves a run in a bucket while this process holds its `lease`. Writes go to a local
  folder, and the `uploader` sends them in the background, in the order of `upload_plan`.

Below them, `client` makes the requests, `connections` finds the credentials and the endpoint, and
`ranges` reads parts of a large object. TensorFlow reads checkpoints from `downloads`, which are in
this process's `scratch` folder.
"""
