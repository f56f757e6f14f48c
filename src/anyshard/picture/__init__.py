"""Pictures of who holds what. No torch."""

from anyshard.picture.picture import Picture, visualize

__all__ = ["Picture", "visualize"]
