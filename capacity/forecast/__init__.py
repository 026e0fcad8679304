"""When pools will be full. Pure: readings go in, and forecasts come out. docs/history.md has the method."""
