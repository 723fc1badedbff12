"""The wheel that a user installs."""

import os
import subprocess
import sys
from importlib import metadata
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.server import ROOT

PACKAGES = [ROOT / "gateway/turnstile", ROOT / "plugins/turnstile_vllm", ROOT / "plugins/turnstile_cpu"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked as an installer would."""
    dist, folder = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", dist]
    subprocess.run(command, cwd=ROOT, check=True)
    with ZipFile(next(dist.iterdir())) as wheel:
        wheel.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def distribution(site):
    (found,) = metadata.distributions(path=[str(site)])
    return found


def requirements(distribution, extras=()):
    """The distribution's requirements that apply on this machine."""
    listed = map(Requirement, distribution.requires or ())
    return [
        one
        for one in listed
        if not one.marker or any(one.marker.evaluate({"extra": e}) for e in ("", *extras))
    ]


def brought_by(wanted):
    """Every requirement that `wanted` leads to, among the installed packages."""
    found, queue = set(), list(wanted)
    while queue:
        if (one := queue.pop()) not in found:
            found.add(one)
            queue += requirements(metadata.distribution(one.name), one.extras)
    return found


def implied(requirement, others):
    """Whether each version that `others` allow meets `requirement`, or they do not name its package."""
    name = canonicalize_name(requirement.name)
    same = [other for other in others if canonicalize_name(other.name) == name]
    floors = [
        bound.version.removesuffix(".*")
        for other in same
        for bound in other.specifier
        if bound.operator in (">=", "==")
    ]
    return not same or all(
        bound.operator == ">=" and any(map(bound.contains, floors)) for bound in requirement.specifier
    )


def test_the_wheel_holds_the_three_packages_whole_and_nothing_else(distribution):
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("*")
        if path.suffix in (".py", ".jinja", ".sql", ".typed")
    }
    shipped = {str(path) for path in distribution.files if ".dist-info" not in str(path)}
    assert shipped == sources
    assert distribution.read_text("licenses/LICENSE")


def test_the_entry_points_and_templates_load_from_the_wheel_outside_the_checkout(site, distribution):
    assert {(entry.group, entry.name) for entry in distribution.entry_points} == {
        ("console_scripts", "turnstile"),
        ("vllm.endpoint_plugins", "turnstile"),
        ("vllm.general_plugins", "turnstile"),
        ("vllm.platform_plugins", "turnstile"),
    }
    program = """
import sys
from importlib.metadata import distribution
from turnstile.templates import SHIPPED
for entry in distribution("vllm-turnstile").entry_points:
    print(sys.modules[entry.load().__module__].__file__)
print(*SHIPPED.values(), sep="\\n")
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    paths = subprocess.check_output(
        [sys.executable, "-c", program], cwd=site.parent, env=environment, text=True
    )
    assert all(path.startswith(str(site)) for path in paths.splitlines())
    for name in ("alpaca", "baichuan2", "chatml", "vicuna"):
        assert f"{name}.jinja" in paths


def test_installing_it_beside_vllm_changes_none_of_vllms_packages(distribution):
    theirs = brought_by([Requirement("vllm")])
    ours = requirements(distribution)
    for one in brought_by(one for one in ours if one.name != "vllm"):
        assert one.specifier.contains(metadata.version(one.name), prereleases=True), one
    # Another environment may hold other versions, so we ask for no more than vLLM does. The exception is
    # pydantic-settings, for `NoDecode`.
    stricter = {one.name for one in ours if one.name != "vllm" and not implied(one, theirs)}
    assert stricter <= {"pydantic-settings"}


def test_it_accepts_every_release_of_its_vllm_series_and_no_other(distribution):
    (vllm,) = (one.specifier for one in requirements(distribution) if one.name == "vllm")
    versions = ["0.32.9", "0.33.0", "0.34.9", "0.35.0", "0.35.0+cpu", "0.35.7", "0.36.0"]
    assert list(vllm.filter(versions)) == versions[1:-1]
