"""Print each placement method's size, ratio and time on CSV files (id,lower,upper,size) or generated instances."""

import argparse
import csv
from pathlib import Path
from random import Random
from time import perf_counter

from lowtide.offsets import DEFAULT_TIME_LIMIT, METHODS, plan_offsets

Rows = list[tuple[int, int, int]]


def read_csv(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8-sig") as file:
        try:
            return [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"{path} needs a header and integer columns lower, upper and size") from None


def training_like(count: int, random: Random) -> Rows:
    """Stacked activations, short temporaries, and gradients that live to the end."""
    layers = count // 4
    end = 4 * layers + 4
    rows = []
    for layer in range(layers):
        forward, backward = 2 * layer, 4 * layers - 2 * layer
        lifetimes = [
            (forward, backward + random.randint(1, 3)),
            (forward, forward + random.randint(1, 4)),
            (backward, backward + random.randint(2, 4)),
            (backward, end),
        ]
        rows += [(lower, upper, 256 * random.randint(1, 2 ** random.randint(4, 12))) for lower, upper in lifetimes]
    return rows


def unstructured(count: int, random: Random) -> Rows:
    lowers = [random.randrange(count) for _ in range(count)]
    return [(lower, lower + random.randint(1, 100), random.randint(1, 1000)) for lower in lowers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, metavar="CSV")
    parser.add_argument("--training", nargs="+", type=int, default=[], metavar="BUFFERS", help=training_like.__doc__)
    parser.add_argument("--random", nargs="+", type=int, default=[], metavar="BUFFERS", help="Random lifetimes.")
    parser.add_argument("--alignment", type=int, default=1)
    parser.add_argument("--time-limit", type=float, default=DEFAULT_TIME_LIMIT, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0, help="For the search and the generated instances.")
    args = parser.parse_args()
    if not (args.paths or args.training or args.random):
        parser.error("give CSV files, --training or --random")

    try:
        instances = [(path.stem, read_csv(path)) for path in args.paths]
        instances += [("training", training_like(count, Random(args.seed))) for count in args.training]
        instances += [("random", unstructured(count, Random(args.seed))) for count in args.random]
        print(f"{'instance':<12}{'buffers':>8}  {'method':<9}{'size':>15}{'ratio':>10}{'seconds':>9}")
        for name, rows in instances:
            for method in METHODS:
                started = perf_counter()
                plan = plan_offsets(rows, args.alignment, method=method, time_limit=args.time_limit, seed=args.seed)
                seconds = perf_counter() - started
                print(f"{name:<12}{len(rows):>8}  {method:<9}{plan.size:>15,}{plan.ratio:>10.4f}{seconds:>9.2f}")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
