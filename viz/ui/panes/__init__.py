"""One widget for each thing that the screen shows. Each follows the session."""
