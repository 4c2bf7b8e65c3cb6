"""Step 4, filter: repeated passages are cut, and the kept rows and the log of removals are written."""
