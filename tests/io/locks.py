"""Makes folders unreadable, which chmod does not do for root."""

import errno
import os


def lock(monkeypatch, *folders):
    """Creates those that do not exist."""
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    scandir, locked = os.scandir, set(map(os.path.realpath, folders))

    def refusing(path="."):
        if not isinstance(path, int) and os.path.realpath(path) in locked:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
