"""Plans the moves that even out pools. docs/rebalancing.md explains it."""
