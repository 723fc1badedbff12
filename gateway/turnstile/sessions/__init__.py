"""What outlives a request: conversations, responses and notes, and the stores that hold them."""
