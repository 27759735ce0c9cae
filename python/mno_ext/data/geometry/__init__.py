"""Runs that each have their own mesh or sensors: what is kept of them, and what they share."""
