"""The record of decisions: `writer` keeps it; `reader`, `replay` and `simulate` use it. docs/trace.md has the format."""
