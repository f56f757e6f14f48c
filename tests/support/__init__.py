"""Helpers that several tests share: real processes, oracles, stand-ins and the simulator."""
