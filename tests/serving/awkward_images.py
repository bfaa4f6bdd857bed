"""One picture, saved in the ways that decoders disagree on."""

import cv2
import numpy as np
from PIL import Image, ImageOps


def write_awkward_images(folder, picture):
    """Returns the RGB pixels that a viewer shows for each name. dark16.png should be refused."""
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in "turned.JPG", "turned.png":
        picture.rotate(90, expand=True).save(folder / name, exif=exif)
    picture.convert("P").save(folder / "palette.png")
    picture.convert("CMYK").save(folder / "cmyk.jpg")
    picture.convert("L").resize((2 * picture.width, 2 * picture.height)).save(folder / "grey.png")
    translucent = picture.copy()
    translucent.putalpha(200)
    translucent.save(folder / "alpha.png")
    shown = {
        path.name: np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        for path in folder.iterdir()
    }
    for name, step in ("deep16.png", 257), ("dark16.png", 16):
        cv2.imwrite(str(folder / name), np.asarray(picture, np.uint16)[..., ::-1] * step)
    return dict(sorted((shown | {"deep16.png": np.asarray(picture)}).items()))
