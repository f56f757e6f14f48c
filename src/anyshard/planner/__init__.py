"""Who sends which box to whom, in which rounds, at what cost. No torch."""
