"""The check against evaluation sets: `items` reads them, `scanning` proposes rows, and `evidence` decides."""
