"""What an export may show of a run."""
