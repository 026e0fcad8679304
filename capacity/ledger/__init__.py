"""All SQL. Each function that takes a connection is one step of a transaction, run by `Database.write` or `read`."""
