"""What a chat template says, and what history keeps. Values in, values out; no I/O.

Rendering, tokenizing and storage are passed in by the caller.
"""
