"""Knows which value each live tensor holds."""
