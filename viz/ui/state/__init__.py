"""What the user has done, and the work behind the panes. Nothing here knows of Textual."""
