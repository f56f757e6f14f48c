"""Votes, blame and the numbering of calls, in memory, at up to 1,024 ranks."""

import random

import pytest

import anyshard as ash
from anyshard.comm import threads, votes
from anyshard.comm.blame import FailureReport, RankFailure
from anyshard.comm.history import History, JobHistory
from anyshard.comm.votes import Answer, Refusal, Tally, VoteHeader
from anyshard.errors import InvalidValueError, name_ranks


def ballot(value=None, label="a call", history=0, desync_reason="", refusal=None, terms=None):
    return VoteHeader(label, 1, terms or {}, refusal, (history, 0), desync_reason, 0, 0, ""), value


def vote(ballots, absent=(), ranks=None):
    """Each rank's tally, whom it is left waiting for, and the size of each message of rank 0."""
    size, sent = len(ballots), []
    tallies = [Tally(*each, ranks or range(size), index) for index, each in enumerate(ballots)]
    awaited = {rank: [] for rank in absent}
    for distances in votes.steps(size):
        messages = {r: tally.message() for r, tally in enumerate(tallies) if r not in awaited}
        sent += [len(messages.get(0, b""))] * len(distances)
        for rank in messages:
            senders = [(rank - distance) % size for distance in distances]
            if missing := [sender for sender in senders if sender not in messages]:
                awaited[rank] = missing
            else:
                tallies[rank].add(zip(distances, map(messages.get, senders), strict=True))
    return tallies, awaited, sent


@pytest.mark.parametrize("size", [1, 2, 3, 8, 9, 48, 65, 1024])
def test_every_rank_learns_every_value(size):
    rng = random.Random(size)
    ranks = tuple(sorted(rng.sample(range(3 * size), size)))
    values = [rng.choice([0, 0, 0, 0, 1, 2]) for _ in ranks]
    expected = {}
    for rank, value in zip(ranks, values, strict=True):
        expected.setdefault(value, []).append(rank)
    tallies, _, _ = vote(list(map(ballot, values)), ranks=ranks)
    for index in rng.sample(range(size), min(size, 50)):
        assert tallies[index].values(int) == list(expected.items())


def test_a_votes_messages_grow_with_the_logarithm_of_the_job():
    sent = {size: vote([ballot("terms")] * size)[2] for size in (8, 64, 512, 1024)}
    assert [len(sizes) for sizes in sent.values()] == [7, 9, 13, 15]
    assert max(sent[1024]) <= max(sent[8]) + 1024 // 8


@pytest.mark.parametrize("shape", [(1024,), (128, 8), (32, 32), (2, 512), (16, 8, 8)])
def test_a_rank_of_1024_has_few_sockets_for_its_votes(shape):
    """It votes with all ranks, and along each axis. `tests/cuda` counts its 9 other sockets."""
    mesh = ash.Mesh.from_shape(shape)
    for rank in (0, 1, 100, 517, 1023):
        outgoing, incoming = set(), set()
        for ranks in (mesh.ranks, *(mesh.through(rank, axis).ranks for axis in range(mesh.ndim))):
            index = ranks.index(rank)
            for distance in (each for step in votes.steps(len(ranks)) for each in step):
                outgoing.add(ranks[(index + distance) % len(ranks)])
                incoming.add(ranks[index - distance])
        assert len(outgoing) + len(incoming) + 9 < 64


def test_values_come_back_typed():
    tally = Tally(*ballot(threads.ThreadCensus("a", ["b"])), (0,), 0)
    ((value, _),) = tally.values(threads.ThreadCensus)
    assert value.others == ["b"]


@pytest.mark.parametrize(
    ("odd", "kind", "text"),
    [
        (ballot(refusal=Refusal.of(InvalidValueError("no"))), ValueError, "on rank 700: no"),
        (ballot(refusal=Refusal.of(MemoryError("full"))), ash.PeerError, "MemoryError: full"),
        (ballot(label="save"), ash.MismatchError, "rank 700: save"),
        (ballot(terms={"shape": "3"}), ash.MismatchError, "rank 700: 3"),
        (ballot(history=5), ash.MismatchError, "and on rank 700"),
        (ballot(desync_reason="Ctrl-C"), ash.MismatchError, "rank 700: Ctrl-C"),
    ],
)
def test_one_rank_in_1024_stops_them_all(odd, kind, text):
    tallies, _, _ = vote([odd if rank == 700 else ballot() for rank in range(1024)])
    for rank in (0, 699, 701, 1023):
        ballots = tallies[rank].headers()
        error = votes.out_of_step(ballots, name_ranks) or votes.objection(
            ballots, ballot()[0], name_ranks
        )
        assert isinstance(error, kind) and text in str(error)


@pytest.mark.parametrize("fate", ["stuck", "dead", "failed"])
def test_1024_ranks_blame_the_one_at_fault(fate):
    size, culprit = 1024, 313
    _, awaited, _ = vote([ballot()] * size, absent=[culprit])
    assert sum(culprit in ranks for ranks in awaited.values()) < len(awaited) / 10
    reports = {r: FailureReport(r, awaited.get(r, ()), True) for r in range(size) if r != culprit}
    for rank, report in reports.items():
        if fate == "dead" and culprit in awaited.get(rank, ()):
            report.add_death(culprit)
        elif fate == "failed" and culprit in awaited.get(rank, ()):
            report.failed[culprit] = RankFailure("MemoryError")
    distances = [distance for step in votes.steps(size) for distance in step]
    for _ in range(len(votes.steps(size)) + 1):
        messages = {rank: report.encode() for rank, report in reports.items()}
        for rank, report in reports.items():
            for message in {messages.get((rank - distance) % size) for distance in distances} - {
                None
            }:
                report.merge(message)
    assert max(map(len, messages.values())) < 600
    text = {"stuck": "did not answer", "dead": "died", "failed": "failed during a call: Memory"}[
        fate
    ]
    for report in reports.values():
        error = report.verdict("a call", 5, name_ranks)
        assert error.ranks == (culprit,) and f"rank {culprit} {text}" in str(error)
        assert isinstance(error, ash.PeerTimeoutError) == (fate == "stuck")


def test_histories_are_equal_only_after_the_same_failures():
    def after(*outcomes):
        history = History()
        for outcome in outcomes:
            history.begin()
            history.succeed() if outcome is None else history.fail(outcome)
        return history

    assert after(None, "save", None).digest == after(None, "save").digest
    different = [after(), after("save"), after("load"), after(None, "save"), after("save", "save")]
    assert len({history.digest for history in different}) == len(different)
    for history in different:
        history.start_generation(3)
    assert len({(history.digest, history.number) for history in different}) == 1


def test_a_failure_in_one_group_puts_in_doubt_those_with_ranks_that_missed_it():
    past, (world, row, column) = (
        JobHistory(0),
        ((frozenset(r), "") for r in ({0, 1, 2, 3}, {0, 1}, {0, 2})),
    )
    past.note_failure(world, was_abandoned=True, was_a_death=False)
    assert past.status(row, 0, False, 0) == (0, 1, "", 0)
    past.note_failure(row, was_abandoned=False, was_a_death=False)
    assert not past.status(column, 0, False, 0).desync_reason
    past.note_failure(row, was_abandoned=True, was_a_death=True)
    assert "ranks 0, 1" in past.status(column, 0, False, 0).desync_reason
    assert not past.status(
        world, past.failures, False, 0
    ).desync_reason  # it is new since the death
    assert past.status(column, 0, True, None) == (0, 0, "", 0)
    past.note_barrier(world, [past.barrier_vote(world, 0), (4, False)], 0)
    assert past.status(column, 0, False, 0)[:3] == (5, 0, "")


def test_a_call_that_never_ended_puts_a_rank_in_doubt():
    history = History()
    history.begin()
    history.begin()
    assert history.desync_reason and history.epoch == 1


def test_a_thread_has_a_rival_only_if_another_ranks_caller_is_of_its_kind():
    def rivals(*callers):
        return threads.rivals(
            [Answer(threads.ThreadCensus(*each), [r]) for r, each in enumerate(callers)]
        )

    assert rivals(("a", ["a"]), ("a", [])) == {"a": [0]}
    assert rivals(("a", ["b"]), ("b", ["a"])) == {"b": [0], "a": [1]}
    assert rivals(("server", ["server"]), (threads.MAIN, [])) == {}
