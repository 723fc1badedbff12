"""A disk that is small enough to fill, and a stand-in for users who may not mount one."""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

_BALLAST = "ballast"
_disk_usage = shutil.disk_usage


@contextmanager
def small_disk(folder, mebibytes):
    """Mounts a tmpfs on `folder`, and yields whether it could: that takes privileges."""
    folder.mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs", folder]
    mounted = bool(shutil.which("mount")) and subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(folder):
    """Another program's file takes every block that is left."""
    assert os.path.ismount(folder), "only a small disk may be filled"
    ballast = folder / _BALLAST
    try:
        with ballast.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        yield
    finally:
        ballast.unlink()


@contextmanager
def seemingly_filled(folder):
    """No write fails, but a process that uses our `disk_usage` is told that nothing is free."""
    (ballast := folder / _BALLAST).touch()
    try:
        yield
    finally:
        ballast.unlink()


def disk_usage(path):
    usage = _disk_usage(path)
    return usage._replace(free=0) if Path(path, _BALLAST).exists() else usage


class StandIn:
    """Loaded into a server by `--middleware`, to have it use our `disk_usage`."""

    def __new__(cls, app):
        shutil.disk_usage = disk_usage
        return app
