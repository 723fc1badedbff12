"""A server never comes up without the gateway."""

from contextlib import nullcontext

import pytest

from tests.support.server import BIN
from tests.support.starts import TURNSTILE, VLLM, last_words
from turnstile.cli.serve import plugins
from turnstile.errors import StartError
from turnstile.launch import check_environment


def install(folder, name, version, entry_points=""):
    """Make a distribution look installed to whatever has `folder` on its path."""
    metadata = folder / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text(entry_points)


@pytest.mark.parametrize(
    ("command", "flags", "variables", "cause"),
    [
        (TURNSTILE, [], {"TURNSTILE_DRAIN_TIME": "soon"}, "The setting drain_time is wrong"),
        (TURNSTILE, [], {"VLLM_USE_RUST_FRONTEND": "1"}, "vLLM's Rust frontend"),
        (TURNSTILE, ["--grpc"], {}, "--grpc"),
        (VLLM, [], {"TURNSTILE_DRAIN_TIME": "soon"}, "The setting drain_time is wrong"),
        (VLLM, [], {"VLLM_USE_RUST_FRONTEND": "1"}, "vLLM's Rust frontend"),
    ],
)
def test_the_start_stops_with_one_sentence(tmp_path, command, flags, variables, cause):
    assert last_words(tmp_path, command, *flags, **variables).startswith(f"turnstile: {cause}")


def test_an_unsupported_vllm_stops_the_start(tmp_path):
    install(tmp_path, "vllm", "0.36.0")
    assert last_words(tmp_path, TURNSTILE).startswith("turnstile: vLLM 0.36.0 is not supported")


def test_a_missing_hook_stops_the_start(tmp_path):
    (tmp_path / "altered.py").write_text(
        "from vllm.v1.engine.output_processor import OutputProcessor\n"
        "from vllm.entrypoints.cli.main import main\n"
        "del OutputProcessor.process_outputs\n"
        "main()\n"
    )
    assert "OutputProcessor.process_outputs" in last_words(
        tmp_path, [BIN / "python", tmp_path / "altered.py", "serve"]
    )


@pytest.mark.parametrize(
    ("release", "allowed", "refusal"),
    [
        ("0.32.9", "true", "needs version 0.33 to 0.35.$"),
        ("0.33.0", "false", None),
        ("0.34.1+cu130", "false", None),
        ("0.35.1rc2.dev7+g1234abc", "false", None),
        ("0.36.0rc1", "false", "unless TURNSTILE_ALLOW_UNTESTED_VLLM is true"),
        ("0.330.0", "false", "unless TURNSTILE_ALLOW_UNTESTED_VLLM is true"),
        ("0.36.0", "true", None),
        ("1.0.0", "true", None),
    ],
)
def test_a_newer_vllm_can_be_allowed_and_an_older_one_cannot(
    tmp_path, monkeypatch, release, allowed, refusal
):
    install(tmp_path, "vllm", release)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TURNSTILE_ALLOW_UNTESTED_VLLM", allowed)
    with pytest.raises(StartError, match=refusal) if refusal else nullcontext():
        check_environment()


def test_an_allowed_vllm_must_still_have_every_name(tmp_path):
    install(tmp_path, "vllm", "0.36.0")
    (tmp_path / "altered.py").write_text(
        "from vllm import envs\n"
        "from vllm.entrypoints.cli.main import main\n"
        "del envs.environment_variables['VLLM_API_KEY']\n"
        "main()\n"
    )
    command = [BIN / "python", tmp_path / "altered.py", "serve"]
    assert last_words(tmp_path, command, TURNSTILE_ALLOW_UNTESTED_VLLM="true") == (
        "turnstile: This vLLM lacks what Turnstile needs: there is no vllm.envs:VLLM_API_KEY."
    )


def test_without_cpu_fallback_a_server_that_finds_no_gpu_does_not_start(tmp_path):
    assert last_words(tmp_path, TURNSTILE, TURNSTILE_CPU_FALLBACK="false") == (
        "turnstile: vLLM has found no accelerator, and the setting cpu_fallback is false."
    )


def test_other_plugins_keep_loading(tmp_path, monkeypatch):
    groups = "[vllm.general_plugins]\ngeneral = a:b\n[vllm.endpoint_plugins]\nopt_in = a:b\n"
    install(tmp_path, "other", "1.0", groups)
    monkeypatch.syspath_prepend(tmp_path)
    names = plugins({}).split(",")
    assert ("general" in names, "turnstile" in names, "opt_in" in names) == (True, True, False)
    assert plugins({"VLLM_PLUGINS": "opt_in"}) == "opt_in,turnstile"
