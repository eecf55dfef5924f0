"""A worker without a model, which starts in a fraction of a second. Each order says how to behave."""

import os
import time

import msgspec

from changeover.engines.local.channel import Crash, meet_parent
from changeover.errors import Fault, MismatchError


class Order(msgspec.Struct, tag=True):
    what: str
    rank: int = 0


def main():
    channel, placement = meet_parent(Order)
    while order := channel.receive():
        match order.what if order.rank == placement.rank else "":
            case "exit":
                os._exit(3)
            case "crash":
                channel.send(Crash(Fault.of(MismatchError("out of luck", tensors=["a", "b"]))))
            case "hang":
                time.sleep(600)
            case _:
                channel.send(order)


if __name__ == "__main__":
    main()
