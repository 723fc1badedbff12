"""The first release's files, taken from the git history."""

import subprocess

import pytest

from tests.support.processes import program
from tests.support.server import ROOT

FIRST_RELEASE = "6a5ef68"


def first_release(folder, part):
    """Unpacks that folder of the first release into `folder`, and returns its path there."""
    archive = subprocess.run([program("git"), "archive", FIRST_RELEASE, part], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {FIRST_RELEASE}; fetch the whole history")
    subprocess.run([program("tar"), "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder / part
