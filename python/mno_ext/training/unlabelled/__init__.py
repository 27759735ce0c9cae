"""Training from an equation and its conditions, with no solved runs."""
