"""What is stored, as docs/checkpoint-format.md specifies it. Nothing here makes a request."""
