"""Live requests: finding, cancelling, timing out and draining them."""
