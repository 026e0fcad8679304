"""The record of decisions: `writer` keeps it; `reader`, `replay` and `simulate` use it. See docs/trace.md."""
