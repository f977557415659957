"""Between the user's state and what is stored of it: a tree for the manifest, and named arrays."""
