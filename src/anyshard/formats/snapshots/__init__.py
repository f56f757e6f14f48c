"""Snapshots as they lie in the hosts' folders. docs/checkpoint-format.md specifies them."""
