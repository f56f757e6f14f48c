"""Device meshes, groups, agreement between ranks, and the transports."""
