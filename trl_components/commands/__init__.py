"""A recipe as a command, and one module for each command on run folders."""
