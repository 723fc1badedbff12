"""Live turns: the life of each (start with `turn`), and finding, cancelling and draining them."""
