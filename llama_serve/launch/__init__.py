"""Starting the ranks through torchrun, and the outermost code of each rank's process."""
