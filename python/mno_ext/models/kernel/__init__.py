"""`KernelMNO`: its kernel between runs, and its trunk on a mesh."""
