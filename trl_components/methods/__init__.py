"""What only one family of methods needs. Losses are in `objectives`, and networks in `modules`."""
