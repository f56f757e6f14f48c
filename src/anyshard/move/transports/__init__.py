"""The ways in which a packed message gets from one rank to another."""
