"""This process and its machine: seeds, threads, signals, folders and the rest of a job."""
