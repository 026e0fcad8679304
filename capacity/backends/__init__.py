"""The way to the storage: which backends there are, calls to their drivers here or over the bus, and copying."""
