"""A start for annealing, in which the devices share the work at every moment and few urgent tensors cross."""
