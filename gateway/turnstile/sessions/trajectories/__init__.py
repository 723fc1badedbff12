"""Trajectories: all that was sampled in one episode, token for token, to train on.

    tree        the turns, and which turn each one continues
    notes       gives the turns' notes to the history policy
    rollouts    reads sequences to train on off the tree
    stored      keeps the tree in the store

`turnstile.inflight.recording` adds a running turn to its trajectory.
"""
