"""The flags that serve a checkpoint as Qwen3 is served: with its chat template and both of its parsers."""

from importlib.metadata import distribution

QWEN3_FLAGS = [
    *("--chat-template", distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")),
    *("--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
]
