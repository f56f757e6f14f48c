"""Adapters that put anyshard behind other libraries' names. Each is imported only when used."""
