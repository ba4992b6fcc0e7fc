"""Small tools that any layer may use. Importing one does not load TensorFlow.

- Files: `files` works alike on a disk and, through `storage`, in a bucket. `locks`, `file_digests`
  and `text` lock, checksum and decode files. `layout` names the files of a run.
- Settings: `checks` validates them, `secrets` masks the secret ones, and `extras` asks for an
  optional library.
- Messages: `messages` formats them, `tf_errors` reads TensorFlow's, and `native_logs` holds back
  what its libraries print.
- Threads and signals: `threads` starts every thread, `stopping` turns a signal or the time limit
  into a stop token, and `abandoning` lets a stop leave a call that hangs.
- `generators` seeds and restores Python's and NumPy's random generators.
- `garbage` pauses Python's collector of cycles.
"""
