"""Writes scans byte by byte from the standards, so that no test trusts the library it checks."""

import gzip
import struct

import numpy as np
from PIL import Image

CT_IMAGE, ENHANCED_CT = "1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.2.1"
CAPTURE, DOSE_REPORT = "1.2.840.10008.5.1.4.1.1.7", "1.2.840.10008.5.1.4.1.1.88.67"
AXIAL, CORONAL, SAGITTAL = (1, 0, 0, 0, 1, 0), (1, 0, 0, 0, 0, -1), (0, 1, 0, 0, 0, -1)
LPS_AXES = np.diag([-1.0, -1.0, 1.0])  # NIfTI's world is RAS


def scan(seed=0, shape=(5, 8, 8)):
    """Even Hounsfield values, so that a slope of 2 can store them."""
    return np.random.default_rng(seed).integers(-500, 200, shape).astype(np.int16) * 2


def texture(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 32), np.uint8)


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_nifti(path, stored, axes=LPS_AXES, slope=1, intercept=0):
    """`stored` is [k, j, i], and the columns of `axes` are the directions of i, j and k."""
    header = bytearray(352)
    struct.pack_into("<i", header, 0, 348)
    struct.pack_into("<8h", header, 40, stored.ndim, *stored.shape[::-1], *[1] * (7 - stored.ndim))
    struct.pack_into("<2h", header, 70, 4, 16)
    struct.pack_into("<11f", header, 76, *[1] * 8, 352, slope, intercept)
    struct.pack_into("<h", header, 254, 1)
    struct.pack_into("<12f", header, 280, *np.pad(axes, [(0, 0), (0, 1)]).ravel())
    header[344:348] = b"n+1\0"
    data = bytes(header) + stored.astype("<i2").tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def write_dicom(
    path, hounsfield, z=0, *, patient="", series=1, instance=1, slope=1, axes=AXIAL, **more
):
    """`z` is the place along the axis that the slice faces. `more` is for `_write_dicom`."""
    place = {}
    if axes:
        position = z * (np.arange(3) == np.argmax(abs(np.cross(axes[:3], axes[3:]))))
        place = {0x00200032: ("DS", position), 0x00200037: ("DS", axes)}
    geometry = place | {
        0x00280030: ("DS", (1, 1)),
        0x00281052: ("DS", -1024),
        0x00281053: ("DS", slope),
    }
    names = {
        0x00100020: ("LO", patient),
        0x0020000E: ("UI", f"1.2.{series}"),
        0x00200013: ("IS", instance),
    }
    return _write_dicom(path, (hounsfield + 1024) // slope, geometry | names, **more)


def write_series(folder, hounsfield, prefix="IM", **options):
    for z, values in enumerate(hounsfield):
        write_dicom(folder / f"{prefix}{z}", values, z, **options)
    return folder


def write_multi_frame(path, hounsfield, positions, slopes=None, **more):
    """With `slopes`, each frame has a rescale of its own."""

    def rescale(slope):
        return {0x00289145: ("SQ", [{0x00281052: ("DS", -1024), 0x00281053: ("DS", slope)}])}

    shared = {
        0x00209116: ("SQ", [{0x00200037: ("DS", AXIAL)}]),
        0x00289110: ("SQ", [{0x00280030: ("DS", (1, 1))}]),
    }
    frames = [{0x00209113: ("SQ", [{0x00200032: ("DS", (0, 0, z))}])} for z in positions]
    if slopes:
        frames = [frame | rescale(slope) for frame, slope in zip(frames, slopes, strict=True)]
    else:
        shared |= rescale(1)
    elements = {
        0x00280008: ("IS", len(frames)),
        0x52009229: ("SQ", [shared]),
        0x52009230: ("SQ", frames),
    }
    stored = (hounsfield + 1024) // np.reshape(slopes or 1, (-1, 1, 1))
    return _write_dicom(path, stored, elements, kind=ENHANCED_CT, **more)


def write_report(path, kind=DOSE_REPORT, modality="SR"):
    """A DICOM file with no pixels."""
    return _write_file(path, kind, {0x00080060: ("CS", modality)})


def _write_dicom(
    path,
    stored,
    elements,
    kind=CT_IMAGE,
    modality="CT",
    image_type="",
    description="",
    study="",
    photometric="MONOCHROME2",
    bits=16,
    signed=False,
):
    samples = 3 if photometric == "RGB" else 1
    shorts = {0x02: samples, 0x10: stored.shape[-2], 0x11: stored.shape[-1]}
    shorts |= {0x100: 8 if bits == 8 else 16, 0x101: bits, 0x102: bits - 1, 0x103: signed}
    body = {0x00280000 + tag: ("US", struct.pack("<H", value)) for tag, value in shorts.items()}
    body |= {
        0x00080008: ("CS", image_type.split("/")),
        0x00080016: ("UI", kind),
        0x00080060: ("CS", modality),
        0x0008103E: ("LO", description),
        0x0020000D: ("UI", study),
        0x00280004: ("CS", photometric),
        0x7FE00010: ("OW", stored.repeat(samples).astype("u1" if bits == 8 else "<u2").tobytes()),
    }
    return _write_file(path, kind, body | elements)


def _write_file(path, kind, elements):
    meta = _encode({0x00020002: ("UI", kind), 0x00020010: ("UI", "1.2.840.10008.1.2.1")})
    length = _encode({0x00020000: ("UL", struct.pack("<I", len(meta)))})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(128) + b"DICM" + length + meta + _encode(elements))
    return path


def _encode(elements):
    encoded = b""
    for tag, (kind, value) in sorted(elements.items()):
        if kind == "SQ":
            items = map(_encode, value)
            value = b"".join(struct.pack("<2HI", 0xFFFE, 0xE000, len(i)) + i for i in items)
        elif not isinstance(value, bytes):
            value = "\\".join(map(str, np.atleast_1d(value))).encode()
            value += (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
        layout = "<2H2sxxI" if kind in ("OW", "SQ") else "<2H2sH"
        encoded += struct.pack(layout, tag >> 16, tag & 0xFFFF, kind.encode(), len(value)) + value
    return encoded
