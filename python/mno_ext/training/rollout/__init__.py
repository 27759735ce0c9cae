"""`fit(data, time=...)`: learn one step of a system that is causal and the same at all times."""
