"""Settings, from flags and the config file, and the limits on requests."""
