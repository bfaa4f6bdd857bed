"""What to do when a command runs out of memory."""

import contextlib
import re
from collections.abc import Iterator

from keras_advrobust.errors import UserError

_FREE_SOME = "Stop other programs that hold memory, or use a machine with more."
_USE_THE_CPU = "If it is a GPU that is too small, set CUDA_VISIBLE_DEVICES=-1 to use the CPU."
_CURES = {
    "train": (
        "Lower MICRO_BATCH_SIZE, or set RECOMPUTE=True or PRECISION='bfloat16', with "
        "--gin_params. Failing those, lower IMAGE_SIZE."
    ),
    "evaluate": (
        f"Attacks take the most, and --attacks=none leaves them out. {_FREE_SOME} {_USE_THE_CPU} "
        "The finished cells are kept for the same --output."
    ),
    "predict": f"Try --nopictures. {_FREE_SOME} {_USE_THE_CPU}",
    "benchmark": "Lower --batch or --size. For training, try --micro_batch or --recompute.",
}


@contextlib.contextmanager
def explaining_out_of_memory(command: str) -> Iterator[None]:
    import tensorflow as tf

    explanation = f"Ran out of memory. {_CURES.get(command, _FREE_SOME)}"
    try:
        yield
    except MemoryError as error:
        raise UserError(explanation) from error
    except tf.errors.ResourceExhaustedError as error:
        # TensorFlow raises the same for a full disk, or for too many open files.
        is_memory = re.search("OOM|memory|allocat", error.message)
        raise UserError(explanation if is_memory else " ".join(error.message.split())) from error
