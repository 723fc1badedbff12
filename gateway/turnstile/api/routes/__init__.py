"""Turnstile's own routes."""

from turnstile.api.routes import conversations, requests, responses, status, trajectories

ROUTERS = (status.router, requests.router, conversations.router, responses.router, trajectories.router)
