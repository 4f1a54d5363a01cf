"""Settings, from flags, the config file and the environment, and the limits on requests."""
