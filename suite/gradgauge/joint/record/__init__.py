"""Recording ops on fake tensors, as a functional graph."""
