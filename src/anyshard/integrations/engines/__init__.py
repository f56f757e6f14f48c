"""What the plugins for inference engines share. Nothing here imports an engine."""
