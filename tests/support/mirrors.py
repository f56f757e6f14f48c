"""Stands in for the other ranks of a large job."""

import os
import socket

from anyshard.comm.connections import Connections
from anyshard.net.frames import Frame


class Mirror(Connections):
    """The rest of a job in which all ranks do alike: what goes to rank + d comes from rank - d."""

    size = 0

    def __init__(self, *args):
        super().__init__(*args)
        self.outlets, self.inlets, self.pair = set(), set(), socket.socketpair()

    def opposite(self, peer):
        return (2 * self.rank - peer) % self.size

    def send(self, peer, kind, group, call, payload=b""):
        self.outlets.add(peer)
        self.inlets.add(sender := self.opposite(peer))
        frame = Frame(kind, group, call, bytearray(payload), None)
        self.mailboxes[group].frames[sender, kind].append(frame)

    def export(self, peer, storage):
        exported = self.mappings.export(storage)
        self.mappings.attach(self.opposite(peer), exported.number, os.dup(exported.fd))
        return exported

    def local_socket(self, peer):
        return self.pair[0]
