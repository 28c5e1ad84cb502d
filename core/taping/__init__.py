"""Taping: watching a function run, and making a block of what it did."""
