"""Runs a pickle's opcodes within a budget, which Python's own unpickler cannot.

A few hundred bytes can describe a tuple that takes for ever to hash, or overflows the stack. So
whatever is hashed, passed to a function or returned is measured first, with repeats counted.
"""

from __future__ import annotations

import pickle
import pickletools
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 200

_FREE_BYTES = 16 << 20  # of the budget. The rest grows with the pickle
_RESULT_BYTES = 512 << 20  # more, for the result, which is neither hashed nor copied in passing
_BYTES_PER_BYTE = 128
_OBJECT_BYTES = 32
_LARGE_KEY = 1 << 61  # from which integers can be made to share a hash
_UINT4 = struct.Struct("<I").unpack
_OPCODES = {
    op.code.encode("latin1"): (op.name, op.arg and op.arg.reader) for op in pickletools.opcodes
}
_CONSTANTS: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_TEXTS = (str, bytes, bytearray)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_OLD_STRINGS = ("STRING", "BINSTRING", "SHORT_BINSTRING")
_COUNTS = {"TUPLE1": 1, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "NEWOBJ_EX": 2}


@dataclass(eq=False)
class BlockedObject:
    """Stands for an object that could be made only by running code that the pickle names."""

    name: str

    def refusal(self, file: str) -> str:
        return (
            f"{file} refers to {self.name:.200}, which is not among the tensors and plain values "
            "that can be read without running its code"
        )


@dataclass(eq=False)
class AllowedCallable(BlockedObject):
    """A name that a pickle may call. As a value it is blocked, like any class or function."""

    function: Callable[..., Any]
    takes_blocked: bool = False  # whether the function deals with blocked arguments itself


@dataclass(eq=False)
class DataObject:
    """An object of a class that only carries data."""

    name: str
    state: Any
    # Makes what is kept of a state that the pickle sets later. It may raise, and must be quick.
    reduce: Callable[[Any], Any] | None = None


class Machine:
    """Runs one pickle.

    Args:
    meaning: gives what a module and a name stand for.
    persistent: gives what a persistent id stands for.
    most: a limit on the number of values in the result.
    """

    def __init__(
        self, meaning: Callable[[str, str], Any], persistent: Callable[[Any], Any], most: int | None
    ) -> None:
        self._meaning, self._persistent, self._most = meaning, persistent, most
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []  # the stacks below each mark
        self._memo: dict[int, Any] = {}
        self._spent = 0
        self._collisions: Counter[tuple[int, int]] = Counter()
        self._spoiled: dict[int, tuple[Any, BlockedObject]] = {}  # containers with a blocked key

    def run(self, stream: Any) -> Any:
        self._stream = stream
        read, memo, stack = stream.read, self._memo, self._stack
        while (code := read(1)) != pickle.STOP:  # the commonest opcodes come first
            if code == pickle.LONG_BINPUT:
                memo[_UINT4(read(4))[0]] = stack[-1]
            elif code == pickle.BINGET:
                stack.append(memo[read(1)[0]])
            elif code == pickle.BININT1:
                stack.append(read(1)[0])
            elif code == pickle.MARK:
                self._outer.append(stack)
                stack = self._stack = []
            elif code == pickle.TUPLE2:
                stack[-2:] = [(stack[-2], stack[-1])]
            elif code == pickle.TUPLE:
                made, stack = tuple(stack), self._outer.pop()
                stack.append(made)
                self._stack = stack
            elif code == pickle.REDUCE:
                arguments = stack.pop()
                stack[-1] = self._call(stack[-1], arguments)
            elif code in _OPCODES:
                name, reader = _OPCODES[code]
                self._step(name, reader and reader(stream))
                stack = self._stack
            else:
                raise ValueError(
                    f"its pickle has the opcode {code!r}" if code else "its pickle ends early"
                )
        self._spent -= _RESULT_BYTES
        self._measure(value := self._stack.pop())
        return self._cleared(value) if self._spoiled else value

    def _step(self, name: str, argument: Any) -> None:
        made: Any
        match name:
            case _ if name in _LITERALS:
                made = argument
            case _ if name in _CONSTANTS:
                made = _CONSTANTS[name]()
            case "BINPERSID":
                self._measure(saved := self._stack.pop())
                made = self._persistent(saved)
            case "BINPUT" | "PUT" | "MEMOIZE":
                number = len(self._memo) if argument is None else argument
                made = self._memo[number % (1 << 32)] = self._stack.pop()
            case "LONG_BINGET" | "GET":
                made = self._memo[argument]
            case "PROTO" | "FRAME":
                return
            case "TUPLE1" | "TUPLE3":
                made = tuple(self._operands(name))
            case "LIST":
                made = self._operands(name)
            case "DICT" | "FROZENSET":
                self._add(made := {} if name == "DICT" else set(), self._operands(name))
                made = made if name == "DICT" or id(made) in self._spoiled else frozenset(made)
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                items = self._operands(name)
                self._add(made := self._stack.pop(), items)
            case "GLOBAL":
                made = self._meaning(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                last, module = self._stack.pop(), self._stack.pop()
                self._measure((module, last))
                made = self._meaning(str(module), str(last))
            case "NEWOBJ" | "NEWOBJ_EX":
                arguments = self._operands(name)[0] if name == "NEWOBJ_EX" else self._stack.pop()
                made = self._call(self._stack.pop(), arguments)
            case "BUILD":
                state, made = self._stack.pop(), self._stack.pop()
                if isinstance(made, DataObject):
                    made.state = state if made.reduce is None else made.reduce(state)
                elif type(made) is OrderedDict and isinstance(state, dict):
                    self._measure(metadata := state.get("_metadata"))  # of a module's state dict
                    vars(made)["_metadata"] = metadata
            case "POP" | "POP_MARK":
                if name == "POP" and self._stack:
                    self._stack.pop()
                else:
                    self._operands(name)
                return
            case "DUP":
                made = self._stack[-1]
            case _ if name in _OLD_STRINGS:
                made = argument.encode("latin1").decode(errors="surrogateescape")
            case _:
                raise ValueError(f"its pickle has a stray {name}")
        self._stack.append(made)

    def _operands(self, name: str) -> list[Any]:
        if name in _COUNTS:
            return [self._stack.pop() for _ in range(_COUNTS[name])][::-1]
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _add(self, container: Any, items: list[Any]) -> None:
        if isinstance(container, list):
            container.extend(items)
        elif isinstance(container, dict | set):
            keys = items[::2] if isinstance(container, dict) else items
            self._check_keys(container, keys)
            container.update(zip(keys, items[1::2], strict=True) if keys is not items else keys)
        elif not isinstance(container, BlockedObject):
            raise ValueError(f"its pickle adds items to a {type(container).__name__}")

    def _check_keys(self, container: Any, keys: list[Any]) -> None:
        for key in keys:
            if type(key) is not str or len(key) > 1024:
                if foreign := self._measure(key):
                    self._spoiled[id(container)] = container, foreign
                if type(key) is int and abs(key) >= _LARGE_KEY:
                    self._collisions[place := (id(container), hash(key))] += 1
                    self._spent += self._collisions[place]

    def _call(self, maker: Any, arguments: Any) -> Any:
        if not isinstance(maker, BlockedObject) or not isinstance(arguments, tuple):
            raise ValueError("its pickle calls what is no function")
        if not isinstance(maker, AllowedCallable):
            return maker
        foreign = self._measure(arguments) if arguments else None
        try:
            made = maker.function(*arguments)
        except (ValueError, TypeError):
            if foreign is None:
                raise
            return foreign
        is_sound = foreign is None or maker.takes_blocked or isinstance(made, DataObject)
        return made if is_sound else foreign

    def _measure(self, value: Any) -> BlockedObject | None:
        """Takes what `value` expands to from the budget. Returns what is blocked in it, if any."""
        budget = _FREE_BYTES + _BYTES_PER_BYTE * self._stream.tell()
        foreign, level, count = None, [value], 0
        for _ in range(MAX_DEPTH):
            below: list[Any] = []
            for item in level:
                if (kind := type(item)) is int:
                    self._spent += item.bit_length() >> 3
                elif kind in _TEXTS:
                    self._spent += len(item)
                elif isinstance(item, _CONTAINERS):
                    below += item
                    below += item.values() if isinstance(item, dict) else ()
                    if self._spent + _OBJECT_BYTES * len(below) > budget:
                        break
                elif kind is DataObject:
                    below.append(item.state)
                elif isinstance(item, BlockedObject):
                    foreign = item
            self._spent, count = self._spent + _OBJECT_BYTES * len(below), count + len(below)
            if self._spent > budget:
                raise ValueError("its pickle repeats itself, and so expands to more than the limit")
            if self._most is not None and count > self._most:
                raise ValueError(f"it holds more than {self._most} values")
            if not (level := below):
                return foreign
        raise ValueError(f"its pickle is nested more than {MAX_DEPTH} deep, or contains itself")

    def _cleared(self, value: Any) -> Any:
        """`value` with each container that has a blocked key counted as blocked itself."""
        if id(value) in self._spoiled:
            return self._spoiled[id(value)][1]
        if type(value) in (list, tuple):
            return type(value)(map(self._cleared, value))
        if isinstance(value, dict):
            for key, item in value.items():
                value[key] = self._cleared(item)
        return value
