"""`changeover bench` with the peers in the same run: python -m benchmarks.sync --help"""

import argparse
import itertools
import os

import msgspec

from benchmarks import chart
from changeover.cli.bench.command import job_for, measure, show


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="2000x524")
    parser.add_argument("--trainer", default="plain")
    parser.add_argument("--engine", default="local:tp=1")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--staging-mib", type=int)
    parser.add_argument("--only", nargs="*", default=[], help="the starts of the methods' names")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--chart", help="draw the results as SVG; they must include direct")
    args = parser.parse_args()
    # Both ends of verl's shared memory claim it, and Python then warns once for each sync.
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    job = msgspec.structs.replace(
        job_for(args.model, args.trainer, args.engine, args.layers, args.repeats),
        methods="benchmarks.peers:everything",
        only=args.only,
        staging_bytes=args.staging_mib and args.staging_mib << 20,
    )
    shown, drawn = itertools.tee(measure(job, args.device))
    show(shown, args.json)
    if args.chart:
        chart.draw(list(drawn), args.model, args.chart)


if __name__ == "__main__":
    main()
