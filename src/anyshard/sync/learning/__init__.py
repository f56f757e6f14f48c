"""Learns, from an engine's own loader, which box of each weight goes where."""
