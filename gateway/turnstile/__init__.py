"""Turnstile decides where a model's turn ends and what the next turn remembers of it."""
