"""Turnstile's side of HTTP: the intake of vLLM's routes, and routes of its own."""
