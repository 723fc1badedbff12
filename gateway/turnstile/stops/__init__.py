"""What ends a reply: stop strings, patterns, token ids and loops. Values in, values out; no I/O."""
