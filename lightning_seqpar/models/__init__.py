"""Where sharding starts and ends in a model."""
