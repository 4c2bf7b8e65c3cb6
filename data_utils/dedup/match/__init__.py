"""Step 2, match: each check proposes pairs of rows by their keys, and verifies them."""
