import struct

import cv2
import numpy as np


def write_video(path, frames, rate=10, clockwise=0):
    """From RGB frames. `clockwise` is the turn in degrees that a player must make, for MP4."""
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    if clockwise:  # the track header's matrix, as ISO 14496-12 lays it out
        content = bytearray(path.read_bytes())
        cos, sin = (round(part(np.radians(clockwise))) << 16 for part in (np.cos, np.sin))
        struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, cos, sin, 0, -sin, cos)
        path.write_bytes(content)
    return path


def read_video(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames), capture.get(cv2.CAP_PROP_FPS)
