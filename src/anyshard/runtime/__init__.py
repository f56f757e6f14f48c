"""This process: its memory, devices and settings, and what anyshard changes in it."""
