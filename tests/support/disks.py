"""A disk that is small enough to fill."""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager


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
    ballast = folder / "ballast"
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
