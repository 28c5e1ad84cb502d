"""What the panes read out of a recording, as plain data. Nothing here knows of Textual."""
