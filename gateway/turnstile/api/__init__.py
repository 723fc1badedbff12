"""The HTTP layer: middleware in front of vLLM's routes (start with `intake`), and Turnstile's own routes."""
