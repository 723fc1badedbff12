"""The Dockerfile's steps, run without Docker: in a folder, on a Python with only a stub of vLLM."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.ops.chart import render
from tests.support.processes import program
from tests.support.server import ROOT

STEPS = [
    line.split(" ", 1)
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    if line and not line.startswith("#")
]


def steps(instruction):
    return [rest for name, rest in STEPS if name == instruction]


class Image:
    def __init__(self, folder):
        uv = Path(program(str(ROOT / ".tools/bin/uv"), "uv"))
        self.work, python = folder / "work", folder / "python"
        self.work.mkdir()
        venv.create(python, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": python}))
        self._path = f"{python / 'bin'}:{uv.parent}:{os.defpath}"

    def has_vllm(self, release):
        """The stub requires a torch that no index has, as the real image's own builds do."""
        shutil.rmtree(self.packages / "vllm-0.dist-info", ignore_errors=True)
        (record := self.packages / "vllm-0.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: vllm\nVersion: {release}\nRequires-Dist: torch==0+image\n")

    def run(self, command):
        variables = os.environ | {"PATH": self._path, "PYTHONPATH": ""}
        return subprocess.run(
            command, shell=True, cwd=self.work, env=variables, capture_output=True, text=True, timeout=600
        )


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    image = Image(tmp_path_factory.mktemp("image"))
    image.has_vllm(version("vllm"))
    for *sources, target in map(str.split, steps("COPY")):
        for source in sources:
            copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
            copy(ROOT / source, image.work / target)
    for command in steps("RUN"):
        done = image.run(command)
        assert done.returncode == 0, done.stderr
    return image


def test_the_build_context_holds_what_is_copied_and_nothing_else():
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    copied = {source for step in steps("COPY") for source in step.split()[:-1]}
    assert (everything, {rule[1:] for rule in rules if rule.startswith("!")}) == ("*", copied)


def test_the_steps_install_a_whole_gateway_and_leave_vllm_alone(image):
    assert "serve" in image.run("turnstile --help").stdout
    assert image.run("python3 -c 'import turnstile.api.install'").stderr == ""
    assert image.run("python3 -c 'import asyncpg, redis'").stderr == ""
    assert (image.packages / "turnstile/templates/chatml.jinja").exists()
    assert (image.packages / "turnstile/sessions/stores/postgres/schema.sql").exists()
    assert [path.name for path in image.packages.glob("vllm-*")] == ["vllm-0.dist-info"]


def test_the_build_fails_on_another_vllm(image):
    image.has_vllm("0.32.0")
    done = image.run(steps("RUN")[-1])
    assert done.returncode
    assert "vLLM 0.32.0 is not supported" in done.stderr


def test_a_build_argument_allows_a_newer_vllm(image):
    image.has_vllm("0.36.0")
    (argument,) = (one for one in steps("ARG") if "UNTESTED" in one)
    assert image.run(f"{argument} {steps('RUN')[-1]}").returncode
    assert not image.run(f"{argument.replace('false', 'true')} {steps('RUN')[-1]}").returncode


def test_the_base_image_is_the_vllm_that_the_tests_run_on():
    assert f"VLLM_IMAGE=vllm/vllm-openai:v{version('vllm')}" in steps("ARG")


def test_the_chart_runs_the_image_as_the_image_runs_itself():
    rendered = render({})
    identity = rendered.pod["securityContext"]
    assert steps("USER")[-1] == f"{identity['runAsUser']}:{identity['runAsGroup']}"
    assert json.loads(*steps("ENTRYPOINT")) == rendered.container["command"]
    assert rendered.container["image"].endswith(f":{version('vllm-turnstile')}")
