"""Plain HTTP and HTTPS servers, read-only."""
