"""Where pictures go: a folder, an HTML page or a notebook."""
