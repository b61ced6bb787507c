"""A simulated provider and agents, for trying the gateway with no API key and no network."""
