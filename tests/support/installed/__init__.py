"""With this folder on its PYTHONPATH, vLLM finds the scripted worker's platform among its plugins."""

PLUGIN = "scripted"


def platform():
    return "tests.support.platform.ScriptedPlatform"
