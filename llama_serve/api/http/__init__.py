"""HTTP plumbing that knows no dialect: connections, bodies, errors, CORS, keys and admission."""
