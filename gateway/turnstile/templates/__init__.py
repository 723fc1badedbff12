"""Chat templates for checkpoints that ship none, usable as `--chat-template NAME`."""

from pathlib import Path

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.jinja"))}

NO_TEMPLATE = (
    "This model has no chat template. Start the server with --chat-template and a file, "
    f"or one of: {', '.join(SHIPPED)}."
)
