"""The parts of the manual that are made from the code. Run this module to rewrite them."""

import inspect
import re
import textwrap

import anyshard as ash
from anyshard import patches
from tests.support.manual import ROOT

# Classes whose public methods are listed too. Users never construct those marked False.
WITH_METHODS = {
    "CheckpointManager": True,
    "Publisher": True,
    "RRef": True,
    "ShardedTensor": False,
    "Sharding": True,
    "Subscriber": True,
}


def patch_table():
    rows = [f"| {patch.change} | {patch.purpose} | {patch.when} |" for patch in patches.ALL]
    return "\n".join(["| change | in order to | when |", "| --- | --- | --- |", *rows])


class Shown:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        if isinstance(self.value, ash.MixedPrecisionPolicy):
            return "MixedPrecisionPolicy()"
        return re.sub(r"<Signals\.(\w+): \d+>", r"signal.\1", repr(self.value))


def signature(name, function):
    parameters = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else Shown(p.default))
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]
    line = name + str(inspect.Signature(parameters)).replace(str(256 << 20), "256*2**20")
    line = line.replace("<factory>", "...")
    return textwrap.fill(line, 110, subsequent_indent="    ")


def is_in_the_manual(method):
    pages = [page for page in (ROOT / "docs").glob("*.md") if page.name != "api.md"]
    return any(re.search(rf"[`.]{method}[`(]", page.read_text()) for page in pages)


def signatures_of(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        if not callable(value) or is_error or name in ("FSDPModule", "BackendType"):
            continue
        if WITH_METHODS.get(name, True):
            yield signature(prefix + name, value)
        if name in WITH_METHODS:
            for method in vars(value):
                member = getattr(value, method)
                is_method = inspect.isfunction(member) or inspect.ismethod(member)
                if is_method and not method.startswith("_") and is_in_the_manual(method):
                    yield signature(f"{prefix}{name}.{method}", member)


def signatures():
    modules = {"": ash, "rules.": ash.rules, "rpc.": ash.rpc}
    blocks = ["\n".join(signatures_of(module, prefix)) for prefix, module in modules.items()]
    return "```text\n" + "\n\n".join(blocks) + "\n```"


SECTIONS = {"docs/limits.md": ("patches", patch_table), "docs/api.md": ("signatures", signatures)}


def regenerated(page):
    """The page's text, with its generated part as the code has it now."""
    marker, make = SECTIONS[page]
    before, start, rest = (ROOT / page).read_text().partition(f"<!-- {marker} -->\n")
    return f"{before}{start}{make()}\n{rest[rest.index('<!-- end -->') :]}"


if __name__ == "__main__":
    for page in SECTIONS:
        (ROOT / page).write_text(regenerated(page))
