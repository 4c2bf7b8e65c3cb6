"""Every speed patch of a model. Each has a test that it gives the numbers of the plain path."""
