"""Runs Cofferdam beside its peers, interleaved, and prints a Markdown table. All but `start`, `from_source`, `floor`, `first_request`,
`agent`, `work`, `gate`, `review`, `upkeep`, `growth`, `proxy` and `tls` need root."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import chart
import inspection
import tunnels
from gateway import gateway
from load import load
from measuring import Row
from mirror import mirror
from scope import scope
from server import server
from start import agent, first_request, floor, from_source, growth, idle, start
from tiers import guests, long_lived
from upkeep import upkeep
from work import work
from workspace import gate, review


def proxy(binary: Path, runs: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as top:
        yield from (Row(*row, is_more_better=True) for row in tunnels.compare(binary, max(3, runs // 4), Path(top)))


def tls(binary: Path, runs: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as top:
        found = inspection.compare(binary, max(3, runs // 4), Path(top))
    for peer, target in ("mitmproxy", 5), ("direct", None):
        yield Row("Requests a second where TLS is ended", found["ours"][0], peer, found[peer][0], target, True)
    added = {name: delay - found["direct"][1] for name, (_, delay) in found.items()}
    yield Row("What that adds to a streamed event, ms", added["ours"], "1 ms", 1, 1)
    yield Row("What that adds to a streamed event, ms", added["ours"], "mitmproxy", added["mitmproxy"])


PARTS = {
    part.__name__: part
    for part in [
        start,
        from_source,
        floor,
        scope,
        first_request,
        agent,
        idle,
        proxy,
        tls,
        work,
        gate,
        review,
        upkeep,
        guests,
        mirror,
        growth,
        long_lived,
        server,
        load,
        gateway,
    ]
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmark", description=__doc__)
    parser.add_argument("binary", type=Path, help="the static build, from scripts/package")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runs", type=int, default=20, help="quick parts make more, and slow ones fewer")
    parser.add_argument("--chart", type=Path, help="also draw the targets, as SVG")
    arguments = parser.parse_args()
    binary, rows = arguments.binary.resolve(), []
    print("| Measure | Cofferdam | Beside | Its figure | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)
    for part in arguments.only:
        for row in PARTS[part](binary, arguments.runs):
            print(row, flush=True)
            rows.append(row)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(rows))


if __name__ == "__main__":
    main()
