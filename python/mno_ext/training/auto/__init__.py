"""The choice between a kernel, networks and their average, made inside one budget."""
