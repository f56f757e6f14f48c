"""State dicts: walking, describing and matching them, once for every call that takes one."""
