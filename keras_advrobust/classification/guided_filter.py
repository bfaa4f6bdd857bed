"""The self-guided filter (He, Sun and Tang, 2010), which smooths texture and keeps contours."""

import tensorflow as tf


def self_guided_filter(images: tf.Tensor, radius: int = 2, temperature: float = 0.003) -> tf.Tensor:
    """Filters each channel of each image with itself as the guide.

    Args:
        images: float32 [B, H, W, C] in [0, 1].
        radius: Windows have a side of `2 * radius + 1`, and are cut off at the image's border.
        temperature: Windows whose variance is well below this are flattened, and those well
            above it are kept.

    Returns:
        Images of the same shape and range.
    """

    def window_mean(x: tf.Tensor) -> tf.Tensor:
        return tf.nn.avg_pool2d(x, 2 * radius + 1, 1, "SAME")

    mean = window_mean(images)
    variance = tf.maximum(window_mean(images * images) - mean * mean, 0.0)
    kept = variance / (variance + temperature)
    return window_mean(kept) * images + window_mean((1 - kept) * mean)
