"""Storage drivers. They know only the model, the errors and the units."""
