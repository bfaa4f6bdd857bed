"""Reads the images of a served batch, in which a bad one must not fail the others.

A graph cannot catch an error, but a tf.data pipeline inside it can drop the element that failed.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_advrobust.reading.images import DAMAGED

_PARALLEL_IMAGES = 10


def read_each(
    encoded: tf.Tensor,
    read: Callable[[tf.Tensor], Any],
    why_refused: Callable[[tf.Tensor], tf.Tensor],
) -> tuple[Any, tf.Tensor]:
    """Maps strings [B] by `read`, which gives a nest of tensors of fixed shapes.

    Returns:
        The batch, with ones in the rows that could not be read; and for each row its error,
        string [B], which is empty if there is none.
    """
    every_row = tf.range(tf.size(encoded))
    batch, is_read = _try_rows(read, encoded, every_row)

    def explain() -> tf.Tensor:
        reasons, is_explained = _try_rows(why_refused, encoded, every_row[~is_read])
        return tf.where(is_read, "", tf.where(is_explained, reasons, f"The image {DAMAGED}"))

    return batch, tf.cond(tf.reduce_all(is_read), lambda: tf.fill(tf.shape(encoded), ""), explain)


def even_if_empty(
    serve: Callable[[tf.Tensor], Any], spec: tf.TensorSpec
) -> Callable[[tf.Tensor], Any]:
    """Makes `serve` answer no rows with no rows. Convolutions fail on none, so it gets a filler."""

    def answer(batch: tf.Tensor) -> Any:
        count = tf.shape(batch)[0]
        one_row = tf.TensorSpec([side or 1 for side in spec.shape], spec.dtype)
        answers = serve(tf.cond(count > 0, lambda: batch, lambda: _filler(one_row)))
        return tf.nest.map_structure(lambda rows: rows[:count], answers)

    return answer


def _try_rows(
    function: Callable[[tf.Tensor], Any], encoded: tf.Tensor, rows: tf.Tensor
) -> tuple[Any, tf.Tensor]:
    """A result for each of the B strings, and bool [B]: whether it is `function`'s or a filler."""
    count = tf.size(encoded)
    results = (
        tf.data.Dataset.from_tensor_slices((rows, tf.gather(encoded, rows)))
        .map(
            tf.autograph.experimental.do_not_convert(lambda row, item: (row, function(item))),
            num_parallel_calls=_PARALLEL_IMAGES,
        )
        .ignore_errors()
    )
    # The filler comes first, as row B. It also makes a batch when every row has failed.
    filler = tf.nest.map_structure(_filler, results.element_spec[1])
    results = tf.data.Dataset.from_tensors((count, filler)).concatenate(results)
    done, values = results.batch(tf.cast(count + 1, tf.int64)).get_single_element()
    places = tf.scatter_nd(done[:, None], tf.range(tf.size(done)), [count + 1])[:count]
    return tf.nest.map_structure(lambda value: tf.gather(value, places), values), places > 0


def _filler(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.fill(spec.shape, "") if spec.dtype == tf.string else tf.ones(spec.shape, spec.dtype)
