"""Small environments of our own, registered under trl/."""
