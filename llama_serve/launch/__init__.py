"""Starting the ranks through torchrun, restarting them, and each rank's entry point."""
