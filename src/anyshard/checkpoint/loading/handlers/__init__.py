"""A handler for each kind of entry that a load can fill. `choice.py` picks among them."""
