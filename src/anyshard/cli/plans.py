"""`plan` and `show`, which need no cluster and no torch."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from anyshard.cli.output import JsonFlag, human_bytes, print_json, print_table, say
from anyshard.errors import InvalidValueError

if TYPE_CHECKING:
    from anyshard.geometry.box import Shape
    from anyshard.geometry.sharding import Sharding
    from anyshard.planner.costs import Costs
    from anyshard.planner.schedule import Move

_MESH = "4, 2x2 or dp=2,tp=4; add @4 for the ranks from 4 on, or @3+1 for just those."
_PLACEMENTS = (
    "One per axis, with commas: R, S0, S0:3+14+1 (sizes), S0/128 (multiple of), "
    "S0@576+192+192 (sections), F, F:0+3+17 (offsets), P, P:avg."
)
_RANKS_SHOWN = 16

MeshOption = Annotated[str, typer.Option(help=_MESH, show_default=False)]


def plan(
    what: Annotated[
        str, typer.Argument(help="A shape such as 4096x4096, or a model's file, folder or hub id.")
    ],
    mesh: MeshOption,
    source: Annotated[str, typer.Option("--from", help=_PLACEMENTS, show_default=False)],
    target: Annotated[str, typer.Option("--to", help="As --from.", show_default=False)],
    to_mesh: Annotated[str | None, typer.Option(help="The target's mesh, if another.")] = None,
    dtype: Annotated[str | None, typer.Option(help="By default the model's, or float32.")] = None,
    max_buffer_bytes: Annotated[int, typer.Option(help="The cap on staging memory.")] = 256 << 20,
    as_json: JsonFlag = False,
) -> None:
    """Work out what a move would cost, beside gathering and broadcasting."""
    from anyshard.planner.costs import costs

    ends = _sharding(mesh, source), _sharding(to_mesh or mesh, target)
    moves, adapted = _moves(what, *ends, dtype)
    found = costs(moves, max_buffer_bytes)
    if as_json:
        print_json({"from": str(ends[0]), "to": str(ends[1]), **dataclasses.asdict(found)})
        return
    say(f"{found.tensors} tensor(s), {human_bytes(found.tensor_bytes)}")
    say(f"from {ends[0]}\nto   {ends[1]}")
    if adapted:
        say(f"{adapted} tensor(s) lack a dim that is sharded, and are replicated along its axis")
    _print_costs(found)


def _print_costs(found: "Costs") -> None:
    peer, link = found.gather_and_broadcast, found.busiest_link
    sizes = [
        ("bytes moved", found.bytes_moved, peer.bytes_moved),
        ("most to one rank", max(found.bytes_received.values()), peer.most_bytes_received),
        ("peak staging", found.peak_staging_bytes, peer.peak_staging_bytes),
    ]
    busiest = f"{human_bytes(link.bytes)}, {link.sender} -> {link.receiver}" if link else "none"
    rows: list[list[object]] = [[name, human_bytes(a), human_bytes(b)] for name, a, b in sizes]
    say("")
    print_table(
        ["", "anyshard", "gather and broadcast"],
        [*rows, ["busiest link", busiest, ""], ["rounds", found.rounds, ""]],
    )
    say("")
    listed = list(found.bytes_sent.items())
    print_table(
        ["rank", "sends", "receives"],
        (
            [r, human_bytes(n), human_bytes(found.bytes_received[r])]
            for r, n in listed[:_RANKS_SHOWN]
        ),
    )
    if len(listed) > _RANKS_SHOWN:
        say(f"... and {len(listed) - _RANKS_SHOWN} more, which --json lists")
    if len(listed) < found.ranks:
        say(f"Link, rounds and staging: the worst among {len(listed)} of {found.ranks} ranks.")


def show(
    shape: Annotated[str, typer.Argument(help="Such as 4096x1024.")],
    mesh: MeshOption,
    sharding: Annotated[str, typer.Option(help=_PLACEMENTS, show_default=False)],
    svg: Annotated[str | None, typer.Option(help="Write an SVG file instead; - prints it.")] = None,
) -> None:
    """Draw which ranks hold which boxes of a tensor."""
    from anyshard.geometry.notation import parse_shape
    from anyshard.picture import visualize

    if (sizes := parse_shape(shape)) is None:
        raise InvalidValueError(f"{shape!r} is not a shape. Write it like 4096x1024")
    picture = visualize(sizes, _sharding(mesh, sharding))
    if svg in (None, "-"):
        text = picture.svg() if svg else f"{picture}\n"
        sys.stdout.buffer.write(text.encode())
    else:
        picture.save(str(svg))


def _sharding(mesh: str, placements: str) -> "Sharding":
    from anyshard.geometry.notation import parse_mesh, parse_placements
    from anyshard.geometry.sharding import Sharding

    return Sharding(parse_mesh(mesh), parse_placements(placements))


def _moves(
    what: str, src: "Sharding", dst: "Sharding", dtype: str | None
) -> tuple[list["Move"], int]:
    """The moves, and how many of them are of a model's tensors that lack a sharded dim."""
    from anyshard.geometry.notation import parse_shape
    from anyshard.geometry.partition import partition
    from anyshard.planner.schedule import Move

    if (shape := parse_shape(what)) is not None:
        return [Move(shape, src, dst, _itemsize(dtype) if dtype else 4)], 0
    from anyshard.formats.detect import open_checkpoint

    moves, fitted = [], {}
    for key, tensor in open_checkpoint(what).tensors.items():
        try:
            if tensor.shape not in fitted:
                fitted[tensor.shape] = [_for_shape(end, tensor.shape) for end in (src, dst)]
                for end in fitted[tensor.shape]:
                    partition(end, tensor.shape)
        except InvalidValueError as error:
            raise InvalidValueError(f"{key!r}: {error}") from None
        if tensor.owner == key:
            old, new = fitted[tensor.shape]
            moves.append(Move(tensor.shape, old, new, _itemsize(dtype or tensor.dtype)))
    if not moves:
        raise InvalidValueError(f"{what} holds no tensors")
    return moves, sum((move.src, move.dst) != (src, dst) for move in moves)


def _itemsize(dtype: str) -> int:
    from anyshard.formats.stored import DTYPES

    if dtype not in DTYPES:
        raise InvalidValueError(f"--dtype must be one of {', '.join(DTYPES)}: got {dtype!r}")
    return DTYPES[dtype][0]


def _for_shape(sharding: "Sharding", shape: "Shape") -> "Sharding":
    from anyshard.geometry.placements import Replicate, Shard

    dims = range(-len(shape), len(shape))
    return sharding.with_placements(
        [
            Replicate() if isinstance(p, Shard) and p.dim not in dims else p
            for p in sharding.placements
        ]
    )


COMMANDS = [plan, show]
