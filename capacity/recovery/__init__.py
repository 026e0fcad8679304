"""`reconcile` hands interrupted work back to its operation; `audit` lists what disagrees, and changes nothing."""
