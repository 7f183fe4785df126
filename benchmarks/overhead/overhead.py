#!/usr/bin/env python3
"""Measure what forwarding costs in paceline and its peers, on loopback. See docs/performance.md."""

import argparse
import json
import shlex
import shutil
import ssl
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import (
    BODY_SIZES,
    MEASUREMENT_ERRORS,
    SERVE_ARGUMENTS,
    BenchmarkError,
    Client,
    Server,
    ServerSpec,
    get_cpu_seconds,
    get_memory_kib,
    prepare_benchmark,
    run_wrk,
    start_server,
)
from samples import Row, Sample, format_row, summarize_samples

PENDING_COUNT = 5000
WORKLOADS = {
    "http": "req/cpu-s",
    "https": "req/cpu-s",
    "connect": "req/cpu-s",
    "bulk": "GiB/cpu-s",
    "held": "KiB/conn",
    "latency": "p50 us",
}  # name -> primary metric
MINIMIZED_WORKLOADS = ("held", "latency")


PEERS = [
    *(
        ServerSpec(f"squid-{suite}", "forward", f"squid-{suite} -N -d1 -n overhead$PORT -f $DIR/squid.conf")
        for suite in ("bookworm", "unstable")
    ),
    ServerSpec("trafficserver-bookworm", "forward", "traffic_server-bookworm", tls=False),
    ServerSpec(
        "mitmproxy-conda",
        "forward",
        "mitmdump-conda -q --listen-host 127.0.0.1 -p $PORT --set confdir=$DIR"
        " --set ssl_verify_upstream_trusted_ca=$ROOT/origin-ca.pem --set stream_large_bodies=64k"
        " --set onboarding=false",
    ),
    *(
        ServerSpec(f"nginx-{source}", "reverse", f"nginx-{source} -e stderr -c $DIR/nginx.conf")
        for source in ("bookworm", "unstable", "conda")
    ),
    *(
        ServerSpec(f"haproxy-{suite}", "reverse", f"haproxy-{suite} -db -f $DIR/haproxy.cfg")
        for suite in ("bookworm", "unstable")
    ),
]
ORIGIN = ServerSpec("origin", "reverse", "nginx-bookworm -e stderr -c $DIR/origin.conf")


def read_origin_counters(origin: Server) -> tuple[int, int]:
    """Returns the number of requests that the origin has received, and the number that are pending."""
    words = Client(origin, origin, tls=False).fetch_path("/status").split()
    return int(words[9]), int(words[13]) - 1


def run_keep_alive_load(client: Client, path: str, connections: int, seconds: int) -> dict[str, int]:
    return run_wrk(client, [client.format_request(path)], BODY_SIZES[path], connections, seconds)


def run_one_shot_load(client: Client, path: str, connections: int, seconds: int) -> None:
    """A new connection, and a full handshake, for every request."""
    deadline = time.monotonic() + seconds

    def send_until_deadline(_: int) -> None:
        while time.monotonic() < deadline:
            client.fetch_path(path)

    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(send_until_deadline, range(connections)))


def measure_latency(client: Client, seconds: int) -> Sample:
    """The time of one request at a time, from the client through the proxy to the origin and back."""
    result = run_keep_alive_load(client, "/small", 1, seconds)
    return {"p50 us": result["p50_us"], "p99 us": result["p99_us"]}


def measure_rate(workload: str, client: Client, origin: Server, seconds: int) -> Sample:
    """Requests that reach the origin per CPU-second, in a window inside a steady load."""
    reuse = workload != "connect"
    load: Callable[[Client, str, int, int], object] = run_keep_alive_load if reuse else run_one_shot_load
    path, connections = ("/bulk", 4) if workload == "bulk" else ("/small", 64 if reuse else 8)
    snapshots = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load, client, path, connections, seconds + 1)
        for pause in 0.9, seconds:
            time.sleep(pause)
            snapshots.append((read_origin_counters(origin)[0], get_cpu_seconds(client.proxy.pid), time.monotonic()))
        memory = get_memory_kib(client.proxy.pid, peak=True) / 1024
        running.result()
    requests, cpu, wall = (after - before for before, after in zip(*snapshots, strict=True))
    if requests < 10 or cpu < 0.05:
        raise BenchmarkError(f"too little work to measure: {requests} requests in {cpu:.2f} CPU-seconds")
    unit, amount = ("GiB", requests * BODY_SIZES[path] / 2**30) if workload == "bulk" else ("req", requests)
    return {f"{unit}/cpu-s": amount / cpu, f"{unit}/s": amount / wall, "MiB": memory}


def measure_pending(client: Client, origin: Server) -> Sample:
    """Memory growth per intercepted request that is pending at the origin."""
    before = get_memory_kib(client.proxy.pid, peak=False)
    with ExitStack() as stack:
        for _ in range(2):  # /slow responds to one request a minute
            stack.enter_context(Client(origin, origin, tls=False).send_request("/slow"))
        time.sleep(0.2)
        initial_count = read_origin_counters(origin)[1]
        with ThreadPoolExecutor(16) as pool:
            sockets = list(
                pool.map(lambda _: stack.enter_context(client.send_request("/slow")), range(PENDING_COUNT), timeout=180)
            )
        time.sleep(2)
        after, arrived_count = (
            get_memory_kib(client.proxy.pid, peak=False),
            read_origin_counters(origin)[1] - initial_count,
        )
        ended_count = 0
        for sock in sockets:
            sock.setblocking(False)
            with suppress(ssl.SSLWantReadError):
                sock.recv(1)
                ended_count += 1
    if ended_count > 1 or arrived_count < PENDING_COUNT * 0.99:
        raise BenchmarkError(
            f"{arrived_count} of {PENDING_COUNT} requests wait at the origin; {ended_count} got a response or were closed"
        )
    return {"KiB/conn": (after - before) / PENDING_COUNT, "MiB": after / 1024}


def run_once(spec: ServerSpec, workload: str, root: Path, cpus: set[int], origin: Server, seconds: int) -> Sample | str:
    """Returns one sample from a new process, or an error message."""
    try:
        with start_server(spec, root, cpus, origin) as proxy:
            client = Client(proxy, origin, tls=workload != "http")
            client.fetch_path("/bulk" if workload == "bulk" else "/small")
            if workload == "held":
                return measure_pending(client, origin)
            if workload == "latency":
                return measure_latency(client, seconds)
            return measure_rate(workload, client, origin, seconds)
    except MEASUREMENT_ERRORS as error:
        return str(error) or repr(error)


def summarize_runs(workload: str, runs: dict[ServerSpec, list[Sample | str]]) -> dict[str, Row]:
    """Returns the medians of each server, and the product's ratios."""
    metric = WORKLOADS[workload]
    rows: dict[str, Row] = {
        spec.name: {"role": spec.role, **summarize_samples(samples)} for spec, samples in runs.items()
    }
    scores = {spec: rows[spec.name]["median"][metric] for spec in runs if "median" in rows[spec.name]}
    for product in (spec for spec in scores if spec.role == "product"):
        ratios = rows[product.name]["ratios"] = {}
        for role in "forward", "reverse":
            if peers := [spec for spec in scores if spec.role == role]:
                best = (min if workload in MINIMIZED_WORKLOADS else max)(peers, key=scores.__getitem__)
                ratios[role] = {"peer": best.name, "ratio": scores[product] / scores[best]}
    return rows


def print_report(workload: str, rows: dict[str, Row]) -> None:
    metric = WORKLOADS[workload]
    print(f"\n{workload} ({metric}, {'lower' if workload in MINIMIZED_WORKLOADS else 'higher'} is better)")
    for name, row in rows.items():
        print(f"  {name:<23}", format_row(row))
        for role, comparison in row.get("ratios", {}).items():
            print(f"  {'':<23} {comparison['ratio']:>6.2f}x the best {role} proxy ({comparison['peer']})")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [peer.name for peer in PEERS]
    parser.add_argument(
        "--paceline",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="the product's binary; repeat to compare builds",
    )
    parser.add_argument("--only", default=",".join(WORKLOADS), help="workloads (default: %(default)s)")
    parser.add_argument("--peers", default=",".join(names), help="peers, or '' for none (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=3, help="length of a measured window (default: 3)")
    parser.add_argument("--rounds", type=int, default=3, help="rounds; held runs once (default: 3)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to FILE")
    parser.add_argument("--no-pin", action="store_true", help="do not confine the proxy to a core of its own")
    args = parser.parse_args()
    args.only, args.peers = ([word for word in text.split(",") if word] for text in (args.only, args.peers))
    if unknown := (set(args.only) - set(WORKLOADS)) | (set(args.peers) - set(names)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    if args.seconds < 1 or args.rounds < 1:
        parser.error("--seconds and --rounds must be at least 1")
    if missing := [
        str(p)
        for p in ("nginx-bookworm", "wrk", "openssl", "taskset", *map(Path.absolute, args.paceline))
        if not shutil.which(p)
    ]:
        parser.error(f"cannot run {', '.join(missing)}")
    return args


def main() -> int:
    args = parse_arguments()
    specs = []
    for peer in (peer for peer in PEERS if peer.name in args.peers):
        if shutil.which(program := peer.command.split()[0]):
            specs.append(peer)
        else:
            print(f"skipped {peer.name}: {program} is missing; run install.sh")
    for number, path in enumerate(args.paceline, 1):
        name = "paceline" if len(args.paceline) == 1 else f"{number}:{path.name}"
        specs.append(ServerSpec(name, "product", shlex.quote(str(path.absolute())) + SERVE_ARGUMENTS))

    runs: dict[str, dict[ServerSpec, list[Sample | str]]]
    runs = {workload: {spec: [] for spec in specs if spec.tls or workload == "http"} for workload in args.only}
    with (
        prepare_benchmark(not args.no_pin) as (root, proxy_cpus, load_cpus),
        start_server(ORIGIN, root, load_cpus) as origin,
    ):
        for workload, samples in runs.items():
            for round_index in range(1 if workload == "held" else args.rounds):
                print(f"{workload}: round {round_index + 1}", file=sys.stderr)
                for spec in reversed(samples) if round_index % 2 else samples:
                    samples[spec].append(run_once(spec, workload, root, proxy_cpus, origin, args.seconds))
    results = {workload: summarize_runs(workload, samples) for workload, samples in runs.items()}
    for workload, rows in results.items():
        print_report(workload, rows)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any("failed" in row for rows in results.values() for row in rows.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchmarkError as error:
        sys.exit(f"origin: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
