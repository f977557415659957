"""Random operations on each cloud while a fifth of the requests fail, in every way that they can."""
