"""From a replica and any kind of load to its mean latency and throughput."""

from typing import NamedTuple

from tokroof.core.batching import ENDLESS, Served
from tokroof.core.closed_loop import serve_closed
from tokroof.core.lengths import Lengths
from tokroof.core.open_loop import serve_open
from tokroof.core.replica import Replica
from tokroof.core.specs.load import Load


class Traffic(NamedTuple):
    """A load as plain numbers, which the fit stacks into arrays."""

    lengths: Lengths
    users: float
    rate: float | None  # None in a closed loop
    requests: float
    is_batch: bool
    is_poisson: bool

    @classmethod
    def of(cls, load: Load) -> "Traffic":
        users = load.batch or load.users or 1
        requests = load.batch or load.requests or ENDLESS
        is_batch, is_poisson = bool(load.batch), load.arrivals == "poisson"
        return cls(Lengths.of(load), users, load.rate, requests, is_batch, is_poisson)


def serve(replica: Replica, load: Load) -> Served:
    """The means under this load."""
    return serve_traffic(replica, Traffic.of(load))


def serve_traffic(replica: Replica, traffic: Traffic) -> Served:
    """`serve`, on numbers or on arrays."""
    lengths, users, rate, requests, is_batch, is_poisson = traffic
    if rate is None:
        return serve_closed(replica, lengths, users=users, requests=requests, is_batch=is_batch)
    return serve_open(replica, lengths, rate=rate, requests=requests, is_poisson=is_poisson)
