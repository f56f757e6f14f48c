"""Sockets, addresses, the ways in which processes find each other, and the secure channel."""
