#!/usr/bin/env python3
"""Measure paceline alone, on the traffic that overhead.py leaves out. See docs/performance.md."""

import argparse
import base64
import gzip
import json
import os
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from harness import (
    BODY_SIZES,
    LOOPBACK,
    MEASUREMENT_ERRORS,
    SERVE_ARGUMENTS,
    TIMEOUT_SECONDS,
    BenchmarkError,
    Client,
    Server,
    ServerSpec,
    get_cpu_seconds,
    get_memory_kib,
    open_load_endpoint,
    prepare_benchmark,
    run_process,
    run_wrk,
    start_server,
)
from samples import Sample, format_row, summarize_samples

ORIGIN = ServerSpec("origin", "reverse", "nginx-bookworm -e stderr -c $DIR/api.conf")
STORE = ServerSpec("store", "reverse", "redis-server --bind 127.0.0.1 --port $PORT --save '' --requirepass bench")
SMALL, BULK = BODY_SIZES["/small"], BODY_SIZES["/bulk"]
QUEUED_COUNT = 5000
ACCOUNT_COUNT = 10_000
HOST_COUNT = 2000
ID_COUNT = 1000
GROUP_COUNT = 1000
BEARER = "Authorization: Bearer sk-" + "k" * 48
MODEL_PATH = "/v1/chat/completions"


@dataclass(frozen=True)
class WorkloadRunner:
    """Each `measure_NAME` method is the workload NAME, which starts a new proxy and returns its results."""

    binary: Path
    root: Path
    cpus: set[int]
    origin: Server
    seconds: int

    def measure_http(self) -> Sample:
        """The same as in overhead.py, as the baseline for the other plain workloads."""
        with self._start_proxy(tls=False) as client:
            return self._measure_small(client)

    def measure_https(self) -> Sample:
        """The same for the encrypted workloads."""
        with self._start_proxy() as client:
            return self._measure_small(client)

    def measure_http2(self) -> Sample:
        with self._start_proxy() as client, open_load_endpoint(client) as url:
            argv = ["h2load", "-c4", "-m16", f"-D{self.seconds}", "-H", f":authority: {client.host}", f"{url}/small"]

            def run_load() -> int:
                report = subprocess.run(
                    argv, capture_output=True, check=True, text=True, timeout=TIMEOUT_SECONDS
                ).stdout
                match = re.search(r"(\d+) 2xx, 0 3xx, 0 4xx, 0 5xx", report)
                if not match or "protocol: h2" not in report or " 0 failed" not in report:
                    raise BenchmarkError(report)
                return int(match[1])

            return {"req/cpu-s": measure_per_cpu_second(client, run_load), "MiB": get_peak_mib(client)}

    def measure_mount(self) -> Sample:
        with self._start_proxy(f"--mount api=https://localhost:{self.origin.tls_port}", tls=False) as client:
            client.prefix = "/api"
            return self._measure_small(client)

    def measure_headers(self) -> Sample:
        with self._start_proxy() as client:
            return self._measure_small(client, [client.format_request("/headers", BEARER)])

    def measure_hosts(self) -> Sample:
        """The origin acts as a parent proxy, so that the names need no DNS."""
        with self._start_proxy(config=f'parent_proxy = "{LOOPBACK}:{self.origin.port}"', tls=False) as client:
            request = client.format_request("/small")
            hosts = [f"host{index}.test".encode() for index in range(HOST_COUNT)]
            requests = [request.replace(client.host.encode(), host) for host in hosts]
            self._warm_up(client, requests)
            return self._measure_small(client, requests)

    def measure_new_accounts(self) -> Sample:
        with self._start_proxy() as client:
            fields = [f"{BEARER}{index}" for index in range(20_000 * self.seconds)]
            return self._measure_small(client, [client.format_request("/small", field) for field in fields])

    def measure_per_id(self) -> Sample:
        with self._start_proxy(tls=False) as client:
            requests = [client.format_request(f"/shops/{index}/orders") for index in range(ID_COUNT)]
            self._warm_up(client, requests)
            return self._measure_small(client, requests)

    def measure_groups(self) -> Sample:
        """Each group has a rule, and only plain HTTP can name another group in each request."""
        config = "".join(f'[[client]]\nname = "team{index}"\nmax_share = 0.5\n' for index in range(GROUP_COUNT))
        with self._start_proxy(config=config, tls=False) as client:
            users = [base64.b64encode(f"team{index}.job:".encode()).decode() for index in range(GROUP_COUNT)]
            fields = [f"Proxy-Authorization: Basic {user}" for user in users]
            return self._measure_small(client, [client.format_request("/small", field) for field in fields])

    def measure_no_store(self) -> Sample:
        with self._start_proxy("--store memory") as client:
            return self._measure_small(client)

    def measure_redis(self) -> Sample:
        with (
            start_server(STORE, self.root, os.sched_getaffinity(0)) as store,
            self._start_proxy(f"--store redis://:bench@{LOOPBACK}:{store.port}") as client,
        ):
            return self._measure_small(client)

    def measure_access_log(self) -> Sample:
        with self._start_proxy("--access-log $DIR/access.log") as client:
            return self._measure_small(client)

    def measure_cache_hit(self) -> Sample:
        with self._start_proxy(config='[[rule]]\nhost = "localhost"\ncache = true\ncache_ttl = "1h"') as client:
            path, size = self._write_result("/files", 1 << 10)
            result = self._measure_small(client, [client.format_request(path, BEARER)], size)
            if not re.search(rb"^paceline_cache_hits_total [1-9]\d{2}", fetch_page(client, "/metrics"), re.MULTILINE):
                raise BenchmarkError("the cache had fewer than 100 hits")
            return result

    def measure_cache_miss(self) -> Sample:
        """Each response has an ETag and is stored, and no URL is repeated."""
        with self._start_proxy("--cache localhost") as client:
            path, size = self._write_result("/files", 1 << 10)
            indexes = range(100_000 * self.seconds)
            return self._measure_small(client, [client.format_request(f"{path}?{i}", BEARER) for i in indexes], size)

    def measure_tunnel(self) -> Sample:
        with self._start_proxy("--tunnel localhost") as client:
            return self._measure_small(client) | self._measure_large(client, client.format_request("/bulk"), BULK)

    def measure_post_1k(self) -> Sample:
        with self._start_proxy() as client:
            return self._measure_small(client, [client.format_request(MODEL_PATH, BEARER, body=build_prompt(1 << 10))])

    def measure_post_4m(self) -> Sample:
        with self._start_proxy() as client:
            return self._measure_large(client, client.format_request(MODEL_PATH, BEARER, body=build_prompt(4 << 20)))

    def measure_upload(self) -> Sample:
        """The body is too large to be buffered for a retry."""
        with self._start_proxy() as client:
            return self._measure_large(client, client.format_request(MODEL_PATH, BEARER, body=build_prompt(16 << 20)))

    def measure_graphql(self) -> Sample:
        """The result has 1 KiB, and ends with a cost bucket."""
        with self._start_proxy() as client:
            path, size = self._write_result("/graphql", 1 << 10)
            return self._measure_small(client, [client.format_request(path, BEARER, body=build_query(0))], size)

    def measure_graphql_new(self) -> Sample:
        """There are too many documents for the cache of parsed ones."""
        with self._start_proxy() as client:
            path, size = self._write_result("/graphql", 1 << 10)
            requests = [client.format_request(path, BEARER, body=build_query(index)) for index in range(50_000)]
            return self._measure_small(client, requests, size)

    def measure_graphql_4m(self) -> Sample:
        with self._start_proxy() as client:
            path, size = self._write_result("/graphql", 4 << 20)
            return self._measure_large(client, client.format_request(path, BEARER, body=build_query(0)), size)

    def measure_graphql_gzip(self) -> Sample:
        """The same result is compressed, and the rate is of its decoded size."""
        with self._start_proxy() as client:
            path, size = self._write_result("/graphql", 4 << 20, is_compressed=True)
            request = client.format_request(path, BEARER, body=build_query(0))
            return self._measure_large(client, request, size, counted_bytes=4 << 20)

    def measure_pages(self) -> Sample:
        with self._start_proxy(tls=False) as client, closing(HTTPConnection(LOOPBACK, client.proxy.port)) as connection:
            for number in range(ACCOUNT_COUNT):
                connection.request("GET", f"{client.prefix}/small", headers={"Authorization": f"Bearer {number}"})
                connection.getresponse().read()
            if (tracked := json.loads(fetch_page(client, "/status.json"))["tracked"]) < ACCOUNT_COUNT:
                raise BenchmarkError(f"only {tracked} quotas are tracked")
            paths = "/status.json", "/metrics"
            times = {f"ms for {path}": measure_median_ms(fetch_page, client, path) for path in paths}
            return times | {"MiB": get_peak_mib(client)}

    def measure_queued(self) -> Sample:
        with self._start_proxy() as client, ExitStack() as stack:
            client.fetch_path("/exhausted")
            before = get_memory_kib(client.proxy.pid, peak=False)
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(lambda _: stack.enter_context(client.send_request("/exhausted")), range(QUEUED_COUNT)))
            time.sleep(2)
            after = get_memory_kib(client.proxy.pid, peak=False)
            if (waiting := json.loads(fetch_page(client, "/status.json"))["waiting"]) != QUEUED_COUNT:
                raise BenchmarkError(f"{waiting} of {QUEUED_COUNT} requests are queued")
            return {"KiB each": (after - before) / QUEUED_COUNT}

    def measure_idle(self) -> Sample:
        with self._start_proxy() as client:
            time.sleep(0.5)
            initial_kib, before = get_memory_kib(client.proxy.pid, peak=False), count_wake_ups(client.proxy.pid)
            time.sleep(self.seconds)
            wake_up_count = count_wake_ups(client.proxy.pid) - before
            client.fetch_path("/small")
            used_kib = get_memory_kib(client.proxy.pid, peak=False)
        return {
            "MiB": initial_kib / 1024,
            "MiB after a request": used_kib / 1024,
            "wake-ups/s": wake_up_count / self.seconds,
        }

    def measure_start(self) -> Sample:
        """From starting the process to an accepted connection, with a new CA each time."""
        times = []
        for _ in range(11):
            with socket.create_server((LOOPBACK, 0)) as listener:
                port = listener.getsockname()[1]
            state_directory = tempfile.mkdtemp(dir=self.root)
            argv = [str(self.binary), "serve", f"--listen={LOOPBACK}:{port}", f"--state-dir={state_directory}"]
            started_at = time.monotonic()
            with run_process(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
                while not is_listening(port):
                    if time.monotonic() - started_at > TIMEOUT_SECONDS:
                        raise BenchmarkError(f"no connection to port {port} within {TIMEOUT_SECONDS} s")
                    time.sleep(0.0005)
                times.append(time.monotonic() - started_at)
        return {"ms": statistics.median(times) * 1000}

    def measure_run(self) -> Sample:
        def run_command(*argv: str) -> None:
            subprocess.run(argv, check=True, capture_output=True)

        total_ms = measure_median_ms(run_command, str(self.binary), "run", "--", "true")
        return {"ms added": total_ms - measure_median_ms(run_command, "true")}

    @contextmanager
    def _start_proxy(self, flags: str = "", config: str = "", tls: bool = True) -> Iterator[Client]:
        (self.root / "config.toml").write_text(config)
        command = f"{shlex.quote(str(self.binary))}{SERVE_ARGUMENTS} --config $ROOT/config.toml {flags}"
        with start_server(ServerSpec("paceline", "product", command), self.root, self.cpus, self.origin) as proxy:
            yield Client(proxy, self.origin, tls)

    def _warm_up(self, client: Client, requests: list[bytes]) -> None:
        """Sends `requests` until the proxy has had the time to learn the quota of each."""
        remaining_count = 4 * len(requests)
        while remaining_count > 0:
            remaining_count -= run_wrk(client, requests, SMALL, 64, self.seconds)["requests"]

    def _measure_small(self, client: Client, requests: list[bytes] | None = None, size: int = SMALL) -> Sample:
        rate = self._measure_rate(client, requests or [client.format_request("/small")], size, 64)
        return {"req/cpu-s": rate, "MiB": get_peak_mib(client)}

    def _measure_large(self, client: Client, request: bytes, size: int = SMALL, counted_bytes: int = 0) -> Sample:
        rate = self._measure_rate(client, [request], size, 4) * (counted_bytes or len(request) + size)
        return {"GiB/cpu-s": rate / 2**30, "MiB": get_peak_mib(client)}

    def _measure_rate(self, client: Client, requests: list[bytes], size: int, connections: int) -> float:
        # The first second opens the upstream connections. No request that must be new is used up.
        run_wrk(client, requests[-1:], size, connections, 1)
        return measure_per_cpu_second(
            client, lambda: run_wrk(client, requests, size, connections, self.seconds)["requests"]
        )

    def _write_result(self, location: str, size: int, is_compressed: bool = False) -> tuple[str, int]:
        """Writes a GraphQL result of about `size` bytes. Returns its path under `location`, and its length."""
        nodes = [{"id": f"gid://shop/Product/{index * 7919}", "title": f"Item {index}"} for index in range(size // 64)]
        bucket = {"maximumAvailable": 10**12, "currentlyAvailable": 10**12 - 10, "restoreRate": 10**9}
        cost = {"requestedQueryCost": 10, "throttleStatus": bucket}
        body = json.dumps({"data": {"products": {"nodes": nodes}}, "extensions": {"cost": cost}}).encode()
        name, body = ("result.gz", gzip.compress(body)) if is_compressed else ("result", body)
        return f"{location}/{name}", (self.root / name).write_bytes(body)


def build_prompt(size: int) -> str:
    """Returns a chat request that names its model last, so that all of it has to be scanned."""
    line = 'A line of "quoted" text, long enough to be typical of a prompt.\n'
    messages = [{"role": "user", "content": line * (size // (len(line) + 3) - 1)}]
    return json.dumps({"messages": messages, "max_tokens": 256, "model": "large"})


def build_query(cursor: int) -> str:
    """Returns a GraphQL request with 40 fields, whose document contains `cursor`."""
    fields = " ".join(f"field{index} {{ id title }}" for index in range(12))
    return json.dumps({"query": f'query {{ products(after: "{cursor}") {{ nodes {{ id title {fields} }} }} }}'})


def measure_per_cpu_second(client: Client, load: Callable[[], int]) -> float:
    before = get_cpu_seconds(client.proxy.pid)
    return load() / (get_cpu_seconds(client.proxy.pid) - before)


def get_peak_mib(client: Client) -> float:
    return get_memory_kib(client.proxy.pid, peak=True) / 1024


def fetch_page(client: Client, path: str) -> bytes:
    with closing(HTTPConnection(LOOPBACK, client.proxy.port, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read()


def measure_median_ms(action: Callable[..., object], *arguments: object) -> float:
    times = []
    for _ in range(21):
        started_at = time.monotonic()
        action(*arguments)
        times.append(time.monotonic() - started_at)
    return statistics.median(times) * 1000


def count_wake_ups(pid: int) -> int:
    statuses = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", statuses, re.MULTILINE)))


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def main() -> int:
    workloads = [name.removeprefix("measure_") for name in vars(WorkloadRunner) if name.startswith("measure_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paceline", type=Path, required=True, metavar="PATH", help="the binary")
    parser.add_argument("--only", default=",".join(workloads), help="workloads (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=3, help="length of a load (default: 3)")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each workload (default: 3)")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - set(workloads):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")

    runs: dict[str, list[Sample | str]] = {name: [] for name in args.only.split(",")}
    with prepare_benchmark() as (root, proxy_cpus, load_cpus), start_server(ORIGIN, root, load_cpus) as origin:
        runner = WorkloadRunner(args.paceline.absolute(), root, proxy_cpus, origin, args.seconds)
        for round_index in range(args.rounds):
            print(f"round {round_index + 1}", file=sys.stderr)
            for name, samples in runs.items():
                try:
                    samples.append(getattr(runner, f"measure_{name}")())
                except MEASUREMENT_ERRORS as error:
                    samples.append(str(error) or repr(error))
    rows = {name: summarize_samples(samples) for name, samples in runs.items()}
    for name, row in rows.items():
        print(f"{name:<12}", format_row(row))
    return int(any("failed" in row for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
