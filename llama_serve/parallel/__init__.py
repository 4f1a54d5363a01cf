"""How ranks divide a model, talk to each other and notice trouble."""
