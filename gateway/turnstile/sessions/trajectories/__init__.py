"""Trajectories: all that was sampled in one episode, token for token, for training on.

`tree` holds the turns, `notes` lends them to the history policy, `rollouts` reads sequences off them, and
`stored` keeps them in the store. `turnstile.inflight.recording` adds a live turn to it.
"""
