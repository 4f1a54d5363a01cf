"""The routes that manage a running server. Each is marked `for_admins`."""
