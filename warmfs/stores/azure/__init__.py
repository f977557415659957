"""Azure Blob Storage, with or without a hierarchical namespace."""
