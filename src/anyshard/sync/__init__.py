"""Live weights from one job to others, shard to shard."""

from anyshard.sync.publisher import Publisher
from anyshard.sync.subscriber import Subscriber

__all__ = ["Publisher", "Subscriber"]
