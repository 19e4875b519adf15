"""Training scripts, one page each, to run or to copy."""
