"""Replays the ranks' NCCL logs, to find calls that don't match and ranks that wait for each other.

Every call, or group of calls, must complete before its rank goes on to the next. That is stricter than NCCL on a good
day, where small sends are buffered and communicators run side by side, and it is the only order that NCCL guarantees.
"""

from collections import deque
from typing import NamedTuple


class Mismatch(AssertionError):
    pass


class Deadlock(AssertionError):
    pass


class Call(NamedTuple):
    communicator: str
    size: int
    rank: int  # in the communicator
    name: str
    count: int
    type: int
    reduction: int
    peer: int  # or the root

    @property
    def channel(self):
        """Calls on one channel pair up in order."""
        if self.name == "send":
            return self.communicator, self.rank, self.peer
        if self.name == "receive":
            return self.communicator, self.peer, self.rank
        return (self.communicator,)

    @property
    def is_direct(self):
        return self.name in ("send", "receive")

    @property
    def terms(self):
        """What all who take part must agree on."""
        return (self.count, self.type) if self.is_direct else self[3:]


def replay(folder):
    """Returns one call for each exchange that the ranks completed, in order."""
    logs, completed = [_read(path) for path in sorted(folder.glob("*.nccl"))], []
    while logs := [log for log in logs if log]:
        channels = {}
        for log in logs:
            for call in log[0]:
                member = call.rank, call.name  # in an all-to-all, a rank both sends to and receives from itself
                channels.setdefault(call.channel, {}).setdefault(member, (log, call))
        ready = [members for members in (list(members.values()) for members in channels.values()) if _is_full(members)]
        if not ready:
            raise Deadlock("No rank can go on:\n" + "\n".join(str(log[0]) for log in logs))
        for members in ready:
            if len({call.terms for _, call in members}) > 1:
                raise Mismatch("These calls differ:\n" + "\n".join(str(call) for _, call in members))
            for log, call in members:
                log[0].remove(call)
            completed.append(call)
        for log in logs:
            if not log[0]:
                log.popleft()
    return completed


def _is_full(members):
    _, call = members[0]
    return len(members) == (2 if call.is_direct else call.size)


def _read(path):
    return deque([_call(*text.split()) for text in line.split(";")[:-1]] for line in path.read_text().splitlines())


def _call(communicator, size, rank, name, *numbers):
    return Call(communicator, int(size), int(rank), name, *map(int, numbers))
