"""`TreeNode`: a unit's place among the units of its model.

A unit's *children* are the nearest units among its submodules. A `fully_shard` call that puts some
parameters on meshes of their own makes a *chain*: a unit for each mesh, each the only child of the
one before.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from anyshard.fsdp.weak_link import WeakLink


@dataclass(eq=False, repr=False, kw_only=True)
class TreeNode:
    """A unit's name, parent and children.

    A *chain* is the units that one module has, if several.
    """

    class_names: str  # of the unit's modules
    name: str = ""  # the path of its module within the outermost unit
    children: list[Self] = field(default_factory=list)
    next_in_chain: Self | None = None
    _parent: WeakLink[Self] = field(default_factory=WeakLink)

    @cached_property
    def title(self) -> str:
        """The unit as messages name it."""
        return f"{self.name!r} ({self.class_names})" if self.name else self.class_names

    @property
    def parent(self) -> Self | None:
        return self._parent.get()

    @property
    def root(self) -> Self:
        node = self
        while (parent := node._parent.get()) is not None:
            node = parent
        return node

    @property
    def is_root(self) -> bool:
        """Whether it is the outermost unit, or in that unit's chain."""
        parent = self.parent
        return parent is None or (parent.next_in_chain is self and parent.is_root)

    @property
    def has_inner_units(self) -> bool:
        """Whether some of its submodules are units of their own."""
        return bool(self.chain()[-1].children)

    def tree(self) -> Iterator[Self]:
        """This unit, and then all those below it. Children are read after their parent's turn."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.children)

    def chain(self) -> list[Self]:
        return [self] if self.next_in_chain is None else [self, *self.next_in_chain.chain()]

    def contains(self, other: Self) -> bool:
        if other is self:
            return True
        parent = other.parent
        return parent is not None and self.contains(parent)

    def adopt(self, children: Sequence[tuple[str, Self]]) -> None:
        """Makes these named units the children, except for those that have another parent."""
        for former in set(self.children) - {child for _, child in children}:
            former._parent = WeakLink()
        for name, child in children:
            if child.parent is None:
                child._parent = WeakLink(self)
                for below in child.tree():
                    below.rename(f"{name}.{below.name}".strip("."))
        self.children = [child for _, child in children if child.parent is self]

    def rename(self, name: str) -> None:
        self.name = name
        vars(self).pop("title", None)
