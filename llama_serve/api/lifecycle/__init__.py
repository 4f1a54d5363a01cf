"""How the API server starts, announces itself and shuts down."""
