"""Layouts, meshes, boxes and shardings: who holds what. No torch."""
