"""Streams the converted weights into the .pte, and notes where each lies."""
