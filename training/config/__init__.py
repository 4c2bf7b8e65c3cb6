"""One typed config per command. Flags, YAML keys, their help and their checks all come from its fields."""
