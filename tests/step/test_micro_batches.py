import pytest
import tensorflow as tf
from hypothesis import given, strategies

from keras_advrobust.step import micro_batch_sizes, sum_over_micro_batches


@pytest.mark.parametrize(
    ("batch_size", "max_size", "expected"),
    [
        (17, 16, [9, 8]),
        (7, 4, [4, 3]),
        (10, 4, [4, 3, 3]),
        (64, 24, [16] * 4),
        (3, 16, [3]),
        (3, None, [3]),
    ],
)
def test_part_sizes(batch_size, max_size, expected):
    assert micro_batch_sizes(batch_size, max_size) == expected


@given(strategies.integers(1, 300), strategies.integers(1, 70))
def test_parts_are_nearly_equal_and_never_needlessly_small(batch_size, max_size):
    sizes = micro_batch_sizes(batch_size, max_size)
    assert sum(sizes) == batch_size
    assert max(sizes) <= min(max_size, min(sizes) + 1)
    assert min(sizes) >= min(batch_size, max_size // 2)


@pytest.mark.parametrize("unrolled", [False, True])
def test_each_row_is_in_one_part_of_a_static_size(unrolled):
    def function(rows):
        return tf.reduce_sum(tf.one_hot(rows, 13), 0) * rows.shape[0]

    summed = tf.function(
        lambda x: sum_over_micro_batches(function, x, 3, unrolled), autograph=False
    )
    assert summed(tf.range(13)).numpy().tolist() == [3] * 9 + [2] * 4
