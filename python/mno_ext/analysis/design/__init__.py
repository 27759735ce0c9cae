"""Questions about a model's inputs: which of them matter, and which to run next."""
