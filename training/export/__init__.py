"""`d3rlhf export`: a model as a server takes it, and its card."""
