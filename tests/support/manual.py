"""Finds the examples in the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


BLOCK = re.compile(r"(?:<!-- from: (\S+) -->\n)?```python\n(.*?)```", re.DOTALL)
