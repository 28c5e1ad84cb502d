"""NaNs, infs and overflows: where they did harm, and where they were born."""
