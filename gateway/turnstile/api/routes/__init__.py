"""Turnstile's own routes."""

from turnstile.api.routes import conversations, requests, responses, status, trajectories, unoffered

ROUTERS = tuple(
    module.router for module in (status, requests, conversations, responses, trajectories, unoffered)
)
