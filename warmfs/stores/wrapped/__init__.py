"""Any other fsspec filesystem as a store."""
