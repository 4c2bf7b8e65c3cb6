"""Who owns what in an output folder, and how a new run takes an old one's place."""
