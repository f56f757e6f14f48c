"""RPC's pure parts: the codec, exposure, exceptions, device maps and futures."""

import asyncio
import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import operator
import sys
import traceback
import weakref
from fractions import Fraction
from os import getcwd
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard import AnyshardError, rpc
from anyshard.rpc import wire
from anyshard.rpc.device_maps import DeviceMap, DeviceRoute, as_device
from anyshard.rpc.exposure import Exposed, name_of
from anyshard.rpc.failures import decode_error, encode_error
from anyshard.rpc.futures import Future
from anyshard.rpc.serialize import MAX_NESTING, Decoder, Encoder
from anyshard.runtime import (
    rpc_private,
)
from tests.support.rpc_values import TABLE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def encoded(value):
    encoder = Encoder(DeviceRoute(DeviceMap(), "a", "b", is_reply=False).place)
    payload = wire.Payload(encoder.encode(value), encoder.specs)
    return b"".join([wire.pack(wire.Reply(0, None, payload)), *encoder.buffers])


def decoded(message):
    envelope, rest = wire.unpack(memoryview(message))
    if (payload := getattr(envelope, "payload", None)) is None:
        return None
    if wire.size_on_wire(payload.tensors, {"cpu", "meta"}) != len(rest):
        raise wire.MalformedError
    made, views = wire.allocate(payload.tensors)
    wire.fill(views, rest)
    (decoder := Decoder(made, [], Exposed())).take_tracked(payload.tracked)
    return decoder.decode(payload.tree)


def sent(value):
    return decoded(encoded(value))


def from_tree(tree, *specs, data=b""):
    return decoded(wire.pack(wire.Reply(0, None, wire.Payload(tree, list(specs)))) + data)


@dataclasses.dataclass
class Batch:
    rows: int
    extra: object = None

    def __post_init__(self):
        self.rows += 1  # a second run of this would show
        self.derived = 2 * self.rows


@dataclasses.dataclass(frozen=True, slots=True)
class Key:
    name: str


class Point(NamedTuple):
    x: int
    y: int


Colour = enum.Enum("Colour", "RED BLUE")
Mode = enum.Flag("Mode", "READ WRITE")

SAMPLES = [
    *(None, True, -(2**63), 2**63, -(2**200), -0.0, float("nan"), 1j, "é\n\ud800", b"\0", ...),
    *(bytearray(b"a"), range(1, 9, 2), slice(None, 3), (), [[]], {1}, frozenset({(1, 2)})),
    {(1, "a"): [2], None: {}, Key("k"): 0},
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.Counter("aab"),
    collections.deque([1], maxlen=3),
    *(torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), rpc.WorkerInfo("w", 1)),
    *(np.float32(1.5), np.str_(""), np.bool_(True), np.datetime64("2020-01-02"), np.dtype(">i2")),
    *(Batch(1, [Point(1, 2)]), Colour.BLUE, Mode.READ | Mode.WRITE, torch.ones(2, 2).max(0)),
    np.arange(12).reshape(3, 4).T[::-2],
    np.array(3.5),
    np.zeros((0, 2), ">u2"),
    np.array(["ab", "c"]),
    np.array([(1, [2.0, 3.0])], [("a", "u1"), ("b", "f4", 2)]),
    torch.eye(3).to_sparse(),
    torch.eye(3).to_sparse_csr(),
    torch.eye(4).to_sparse_bsc(2),
    torch.quantize_per_tensor(torch.arange(4.0), 0.5, 3, torch.quint8),
    torch.quantize_per_channel(torch.eye(2), torch.ones(2), torch.arange(2), 1, torch.qint8),
    torch.nn.Parameter(torch.ones(2)),
    torch.ones(2, requires_grad=True),
]


@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_a_value_arrives_with_its_type(value):
    got = sent(value)
    assert type(got) is type(value) and repr(got) == repr(value)
    assert getattr(got, "__dict__", None) == getattr(value, "__dict__", None)


@pytest.mark.parametrize("name", [name for name in wire.DTYPES if name[0] != "q"])
def test_every_dtype_keeps_its_bits(name):
    dtype = wire.DTYPES[name]
    bits = torch.randint(2 if name == "bool" else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8)
    got = sent(bits.view(dtype))
    assert got.dtype == dtype and torch.equal(got.view(torch.uint8), bits)
    got = sent(bits.view(dtype)[::2])
    assert got.dtype == dtype and torch.equal(got.view(torch.uint8), bits[::2])


def test_only_the_elements_in_view_travel_and_the_tensor_is_the_receivers_own():
    whole = torch.arange(24_000.0).reshape(20, 30, 40)
    wave = torch.complex(whole[0], whole[1])
    views = [whole[3, 4, 5:7], whole[::7, 1], whole[0, 0, 0], whole[:0], whole.permute(2, 0, 1)]
    for view in (*views, whole[0, 0].expand(3, 40), wave.conj(), wave.conj().imag, wave.mH):
        got = sent(view)
        assert torch.equal(got, view) and len(encoded(view)) < view.nbytes + 100
        assert got.untyped_storage().nbytes() == view.nbytes and got.untyped_storage().resizable()
    assert sent(views[-1]).stride() == views[-1].stride() and whole.untyped_storage().resizable()
    first, second = sent([whole, whole])
    assert first is second and sent(np.frombuffer(b"ab", np.uint8)).flags.writeable


def test_a_state_dict_keeps_its_versions():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert sent(state)._metadata == state._metadata


def test_a_registered_type():
    with pytest.raises(TypeError, match=r"fractions\.Fraction.*register_type"):
        sent(Fraction(1, 3))
    rpc.register_type(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
    assert sent({Fraction(1, 3): 1}) == {Fraction(1, 3): 1}


def test_what_cannot_travel_is_refused_with_a_remedy():
    (loop := []).append(loop)
    (freed := torch.ones(4)).untyped_storage().resize_(0)
    for value, words in [
        (loop, "contains itself"),
        (torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(1, 1)), "state_dict"),
        (np.array([{}]), "tolist"),
        (lambda: 0, "@rpc.expose"),
        (freed, "freed"),
        (torch.ones(1, device="meta"), "set_device_map"),
    ]:
        with pytest.raises(AnyshardError, match=words):
            encoded(value)
    deep = functools.reduce(lambda inner, _: [inner], range(MAX_NESTING), 0)
    assert sent(deep) == deep


@rpc.expose
class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.again = torch.nn.Linear(4, 4)
        self.head = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
        self.head.weight = self.first.weight
        self.register_buffer("scratch", torch.ones(4), persistent=False)

    def forward(self, x):
        return self.head(self.again(self.first(x))) * self.scratch


class Private(torch.nn.Identity):
    pass


@pytest.mark.parametrize(
    "module",
    [
        Tied(),
        torch.nn.LSTM(4, 2),
        torch.nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
        torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.ReLU(True)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_module_arrives_whole(module):
    got, x = sent(module.eval()), torch.randn(3, 4)
    assert type(got) is type(module) and repr(got) == repr(module) and not got.training
    torch.testing.assert_close((got(x), got.state_dict()), (module(x), module.state_dict()))
    for listing in ("named_modules", "named_parameters", "named_buffers"):  # each tie counts once
        own, other = (dict(getattr(each, listing)()) for each in (module, got))
        assert own.keys() == other.keys() and not {*map(id, own.values())} & {
            *map(id, other.values())
        }


def test_a_module_brings_no_code_that_the_receiver_has_not_exposed():
    hooked = torch.nn.Identity()
    hooked.register_forward_hook(print)
    for value in (torch.nn.Sequential(Private()), hooked, torch.nn.functional.relu):
        with pytest.raises(rpc.NotExposedError):
            sent(value)


def test_a_peer_cannot_name_its_way_to_other_code():
    eight = wire.WireTensor("uint8", (8,), "cpu")
    sys.modules.pop("this", None)
    for tree in [
        ["record", "subprocess:Popen", "args", "true"],
        ["record", "this:s"],
        ["record", name_of(Batch), "rows", 1, "__class__", None],
        ["record", name_of(Batch)],
        ["registered", "os:getcwd", None],
        ["module", "subprocess:Popen", ["dict"]],
        ["module", "torch.nn.modules.linear:Parameter", ["dict"]],
        ["module", "torch.nn.modules.linear:Linear", 3],
        ["same module", 0],
        ["tracked", 0],
        ["function", "posix:getcwd"],
        ["ndarray", 0, "O", 1],
        ["ndarray", 0, "f8", 2],
        ["numpy.scalar", "O", bytes(8)],
        ["tensor", -1, False, False],
        ["bytearray", 2**40],
        functools.reduce(lambda inner, _: ["list", inner], range(MAX_NESTING + 1), 0),
    ]:
        with pytest.raises(AnyshardError):
            from_tree(tree, eight, data=bytes(8))
    assert "this" not in sys.modules
    for shape in [(2**62, 0, 2**62), (2**40,)]:
        with pytest.raises(wire.MalformedError):
            from_tree(None, wire.WireTensor("float32", shape, "cpu"))
    for body in (b"\x91" * 100_000, b"\x94\x01\x00\xc0\x92" + b"\x91" * 100_000):
        with pytest.raises(wire.MalformedError):
            decoded(len(body).to_bytes(4, "little") + body)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@given(
    st.recursive(
        LEAVES,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner),
        max_leaves=12,
    )
)
def test_nested_values_round_trip(value):
    assert repr(sent(value)) == repr(value)


@settings(max_examples=400)
@given(st.sampled_from(SAMPLES), st.randoms(use_true_random=True))
def test_damaged_bytes_give_a_value_or_our_error(value, random):
    whole = encoded(value)
    with pytest.raises(wire.MalformedError):
        decoded(whole[: random.randrange(len(whole))])
    for _ in range(20):
        message = bytearray(whole)
        for _ in range(random.randint(1, 3)):
            message[random.randrange(len(message))] = random.randrange(256)
        try:
            encoded(decoded(message))  # what gets through is a value like any other
        except AnyshardError:
            continue


TAGS = "list set dict deque defaultdict int str range tensor ndarray RRef record sparse quantized"
TAGS += " module tracked function"


@settings(max_examples=300)
@given(
    st.recursive(
        st.sampled_from([None, True, 0, 1, -1, 2**62, 0.5, b"", "f4", name_of(Point), {}, []]),
        lambda inner: st.builds(
            lambda tag, parts: [tag, *parts], st.sampled_from(TAGS.split()), st.lists(inner)
        ),
        max_leaves=8,
    )
)
def test_made_up_trees_give_a_value_or_our_error(tree):
    try:
        value = from_tree(tree, wire.WireTensor("uint8", (4,), "cpu"), data=bytes(4))
    except AnyshardError:
        return
    assert encoded(value)


def every_kind_of_message():
    encoder = Encoder(lambda device: "cpu", tracks=True)
    sparse = torch.sparse_coo_tensor(
        [[1, 1]], [2.0, 3.0], (4,), check_invariants=True
    ).requires_grad_()
    tree = encoder.encode([Tied(), sparse, torch.nn.TransformerEncoderLayer(2, 1, 2).activation])
    payload = wire.Payload(tree, encoder.specs, tracked=encoder.tracked_trees, leads_to=[(0, 1, 2)])
    carriers = [
        wire.Request(1, 2, "f", True, payload, False, (3, 4)),
        wire.Gradients((1, 2), 3, payload),
    ]
    notes = [wire.Abort((1, 2), "why"), wire.Entered(1), wire.Ended(1), wire.Ready(True)]
    return [b"".join([wire.pack(each), *encoder.buffers]) for each in carriers] + [
        *map(wire.pack, notes)
    ]


@pytest.mark.parametrize("whole", every_kind_of_message(), ids=lambda whole: str(whole[5]))
def test_damaged_messages_of_autograd_and_modules_give_a_value_or_our_error(whole):
    rng = np.random.default_rng(0)
    for _ in range(600):
        message = np.frombuffer(bytearray(whole), np.uint8)
        message[rng.integers(len(message), size=2)] = rng.integers(256, size=2)
        with contextlib.suppress(AnyshardError):
            decoded(message.tobytes())


def test_the_new_messages_limits():
    for envelope in [
        wire.Abort((0, 0), "x" * (wire.MAX_REASON + 1)),
        wire.Reply(0, None, wire.Payload(None, [], tracked=[0] * (wire.MAX_TRACKED + 1))),
        wire.Reply(0, None, wire.Payload(None, [], leads_to=[(0, 0, 0)] * (wire.MAX_FORESEEN + 1))),
        wire.Reply(0, None, wire.Payload(None, [], tracked=[["tuple", 1, False]])),
        wire.Entered(-1),
    ]:
        with pytest.raises(wire.MalformedError):
            decoded(wire.pack(envelope))


@rpc.expose
class Shop(torch.nn.Identity):
    def sell(self): ...

    def _count(self): ...

    @classmethod
    def open(cls): ...


class Branch(Shop):
    def hidden(self): ...

    @staticmethod
    @rpc.expose
    def marked(): ...


@torch.no_grad()
@rpc.expose
def wrapped():
    return torch.is_grad_enabled()


def test_what_is_exposed():
    exposed = Exposed(["operator", torch.add])
    for function in (Shop, Shop.sell, Shop.forward, Shop.open, Branch.marked, wrapped):
        assert exposed.function(name_of(function)) == function
    for function in (operator.add, torch.add):
        assert exposed.function(name_of(function)) is function
    for function in (Branch, Branch.hidden, Shop._count, torch.load, eval, getcwd):
        with pytest.raises(rpc.NotExposedError, match=r"@rpc.expose.*Options\(expose="):
            exposed.function(name_of(function))
    assert all(exposed.method(Branch(), name) for name in ("sell", "marked", "__call__", "eval"))
    for name in ("hidden", "_count", "__class__", "__init__", "__setattr__", "training"):
        with pytest.raises(rpc.NotExposedError, match=name):
            exposed.method(Branch(), name)


def test_a_listed_module_does_not_expose_what_it_imports():
    exposed = Exposed([sys.modules[__name__]])
    assert exposed.function(name_of(sent)) is sent
    for name in (name_of(getcwd), f"{__name__}:getcwd", f"{__name__}:sys.exit", name_of(Fraction)):
        with pytest.raises(rpc.NotExposedError):
            exposed.function(name)


def test_two_functions_of_one_name_are_not_confused():
    def make():
        @rpc.expose
        def twin(): ...

        return twin

    older, newer = make(), make()
    assert Exposed().function(name_of(newer)) is newer
    with pytest.raises(ValueError, match="both called"):
        name_of(older)


class HiddenError(LookupError):
    pass


@rpc.expose
class SharedError(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("k"), KeyError),
        (KeyError(3), KeyError),
        (ValueError("a", 2), ValueError),
        (FileNotFoundError(2, "No such file", "a.txt"), FileNotFoundError),
        (HiddenError("h"), LookupError),
        (SharedError(7), SharedError),
        (SystemExit("bye"), RuntimeError),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), UnicodeError),
    ],
    ids=repr,
)
def test_an_exception_keeps_its_type_and_its_traceback(error, kind):
    got = error
    for worker in ("first", "second"):
        try:
            raise got
        except BaseException as caught:
            reply = wire.pack(wire.Reply(0, encode_error(caught, worker)))
        got = decode_error(wire.unpack(memoryview(reply))[0].failure, Exposed())
    assert type(got) is kind and (kind is UnicodeError or got.args == error.args)
    printed = "".join(traceback.format_exception(got))
    assert "raise got" in got.remote_traceback and "Raised on first" in printed
    if len(error.args) == 1 and isinstance(error.args[0], str):
        assert "Raised on second" in str(got)


# The caller's map; where x and y start; where they arrive; where the sum is made; where it lands.


@pytest.mark.parametrize(("entries", "start", "arrive", "summed", "back"), TABLE)
def test_device_maps_resolve(entries, start, arrive, summed, back):
    options = rpc.Options(device_maps={"b": entries})
    device_map = DeviceMap().extended(options.device_maps["b"], "b")
    there, home = (DeviceRoute(device_map, "a", "b", is_reply) for is_reply in (False, True))
    assert [there.place(as_device(each)) for each in start] == [str(as_device(d)) for d in arrive]
    assert home.place(as_device(summed)) == str(as_device(back))
    for route in (there, home):
        with pytest.raises(ValueError, match=r"xpu:3.*set_device_map\('b'"):
            route.place(torch.device("xpu:3"))


def test_a_map_that_is_not_one_to_one_is_refused_at_once():
    options = rpc.Options(device_maps={"b": {"cuda": "cpu"}})
    options.set_device_map("b", {"cuda:0": "cpu"})
    for entries in ({"cuda:1": "cpu"}, {"cuda:0": 1}, {1: 2, 3: 2}):
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("b", entries)
    for entries in ({-1: 0}, {"gpu": 0}, {256: 1}, {1.5: 0}, {"meta": 0}, [0]):
        with pytest.raises(AnyshardError):
            options.set_device_map("b", entries)
    assert options.device_maps == {"b": {torch.device("cuda:0"): torch.device("cpu")}}
    assert "hush" not in repr(rpc.Options(secret="hush"))


def test_futures_keep_exception_types_everywhere():
    async def awaited():
        asyncio.get_running_loop().call_soon(future.set_exception, KeyError("k"))
        await following

    future = Future()
    following = future.then(lambda done: done.wait())
    assert isinstance(future.then(id), torch.futures.Future)
    assert isinstance(torch.futures.Future().then(id), rpc_private.AnyFuture)
    for wait in (lambda: asyncio.run(awaited()), future.value, following.wait):
        with pytest.raises(KeyError):
            wait()
    with pytest.raises(KeyError):
        torch.futures.wait_all([following])
    with pytest.raises(RuntimeError, match="already"):
        future.set_result(1)


def test_a_failed_future_does_not_keep_its_waiters_locals():
    def wait():
        future, local = Future(), torch.ones(1)
        future.set_exception(KeyError("k"))
        for each in (future.wait, lambda: torch.futures.wait_all([future])):
            with pytest.raises(KeyError):
                each()
        return weakref.ref(local)

    local = wait()
    gc.collect()
    assert local() is None
