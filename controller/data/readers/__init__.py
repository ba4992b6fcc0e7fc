"""Sources that read files.

- `image_folder`, `tfrecords`, `meta_dataset` and `parquet` each make a source.
- `listing` finds the files that a folder or a pattern stands for, and `shards` checks that a
  numbered set is whole. `file_pool` bounds how many are open.
- `images` decodes pictures, `record_index` finds each record of a TFRecord file, and
  `arrow_columns` turns Parquet's columns into arrays.
- `copies` finds the image files that have the same bytes.
- What cannot be read at any index is copied once into the user's `cache`: by `compression` for
  TFRecords, and as a `row_file` for Parquet.
"""
