"""The rows that a stage trains on: their split, their length limits, and what its models have already seen."""
