"""A recording in words: names and numbers, the outline, and the report of findings."""
