"""A run's output folder: who owns what in it, how a new run takes an old one's place, and what a saved one says."""
