"""Who is asking, and what they may do. `rules` needs the service extra, so nothing is imported here."""
