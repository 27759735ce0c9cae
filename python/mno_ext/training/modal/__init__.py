"""Training a modal model: its layout, its modes, and steps that need no points."""
