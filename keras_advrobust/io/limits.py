"""Size limits for inputs. Each is far above real use, and is checked before the input is read."""

from pathlib import Path

from keras_advrobust.errors import UserError

MAX_PIXELS = 150_000_000
MAX_VOXELS = 2_000_000_000
MAX_BOXES_PER_IMAGE = 50_000
MAX_SET_FILE_BYTES = 8 * 10**9  # a file that labels or lists a whole set
MAX_SMALL_FILE_BYTES = 20 * 10**6  # one image's labels, class names or a data.yaml
MAX_UNPACKED_BYTES = 200 * 10**9

TOO_MANY_PIXELS = f"has over {MAX_PIXELS:,} pixels, the limit. Shrink it, or cut it into tiles."


def require_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise UserError(
            f"{path} has {size / 1e6:,.0f} MB, and the limit for such a file is "
            f"{limit / 1e6:,.0f} MB. Check that it is the right file, or divide it."
        )
