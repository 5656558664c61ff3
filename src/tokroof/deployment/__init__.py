"""A model, a device, an engine and a parallel layout, checked against each other."""
