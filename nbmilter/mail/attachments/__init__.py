"""Text, links and file names from attachments, which a subprocess parses."""
