"""One module for each label format. `cvat` is the shortest example to follow.

A module defines `NAME`, `matches(path)` and `find_splits(path, image_folder)`, and has an entry in
`layouts.FORMATS`. `find_splits` returns a `SplitLabels` for each split, whose `read` parses the
labels into `RawImage`s and passes them to `resolve_image_paths` and `dataset_from_files`.
"""
