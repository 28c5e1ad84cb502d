"""Each kind of picture, composed as DOT."""
