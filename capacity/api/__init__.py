"""`capacity serve`: the Block Storage API, metrics and the dashboard. It needs the `service` extra."""
