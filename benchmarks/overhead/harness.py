"""Starts servers, sends requests through them, and reads their CPU and memory usage."""

import json
import os
import resource
import select
import shlex
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from string import Template
from typing import Any

PEERS_HOME = Path(os.environ.get("PEERS_HOME", "~/.cache/overhead-peers")).expanduser().resolve()
os.environ["PATH"] += f"{os.pathsep}{PEERS_HOME / 'bin'}"

CONF_DIRECTORY = Path(__file__).resolve().parent / "conf"
LOOPBACK = "127.0.0.1"
BODY_SIZES = {"/small": 1024, "/bulk": 8 << 20}
TIMEOUT_SECONDS = 30


class BenchmarkError(Exception):
    """The run produced no valid measurement."""


MEASUREMENT_ERRORS = BenchmarkError, OSError, HTTPException, subprocess.SubprocessError


@dataclass(frozen=True)
class ServerSpec:
    name: str
    role: str  # "forward", "reverse" or "product"
    command: str
    tls: bool = True


SERVE_ARGUMENTS = " serve --listen 127.0.0.1:$PORT --state-dir $DIR/state --upstream-ca $ROOT/origin-ca.pem"


@dataclass(frozen=True)
class Server:
    spec: ServerSpec
    pid: int
    port: int
    tls_port: int
    ca: Path


def read_process_tree(root: int) -> dict[int, list[str]]:
    """The /proc/PID/stat fields (from `state` on) of a process and its descendants."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            stats[int(path.name)] = (path / "stat").read_text().rpartition(")")[2].split()
    pids = [root]
    for parent in pids:
        pids += [pid for pid, fields in stats.items() if int(fields[1]) == parent]
    return {pid: stats[pid] for pid in pids if pid in stats}


def get_cpu_seconds(root: int) -> float:
    return sum(int(n) for fields in read_process_tree(root).values() for n in fields[11:15]) / os.sysconf("SC_CLK_TCK")


def get_memory_kib(root: int, peak: bool) -> int:
    """Returns the RSS of a single process, or the current total PSS of several."""
    pids = read_process_tree(root)
    file, key = ("smaps_rollup", "Pss:") if len(pids) > 1 else ("status", "VmHWM:" if peak else "VmRSS:")
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/{file}").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith(key))


@contextmanager
def run_process(argv: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run a process for the length of the block, then stop it and its descendants by pid."""
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            pids = list(read_process_tree(process.pid)) if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def create_certificates(root: Path, side: str) -> None:
    """Creates a temporary P-256 CA and a leaf for localhost, each as .pem, .key and .both."""
    leaf = (
        f"-subj /CN=localhost -CA {side}-ca.pem -CAkey {side}-ca.key -addext extendedKeyUsage=serverAuth"
        " -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    authority = f"-subj /CN={side}-ca -addext keyUsage=keyCertSign -addext basicConstraints=critical,CA:TRUE"
    for name, options in (f"{side}-ca", authority), (f"{side}-leaf", leaf):
        command = (
            f"openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
            f" -days 2 -keyout {name}.key -out {name}.pem {options}"
        )
        subprocess.run(command.split(), cwd=root, check=True, capture_output=True, timeout=TIMEOUT_SECONDS)
        (root / f"{name}.both").touch(0o600)
        (root / f"{name}.both").write_text("".join((root / f"{name}.{x}").read_text() for x in ("key", "pem")))


@contextmanager
def start_server(spec: ServerSpec, root: Path, cpus: set[int], origin: Server | None = None) -> Iterator[Server]:
    """Start a fresh server in a directory of its own and wait until its port accepts."""
    server_directory = Path(tempfile.mkdtemp(dir=root))
    for directory in root, server_directory:  # Squid drops root privileges before it reads its hosts file
        directory.chmod(0o711)
    with socket.create_server((LOOPBACK, 0)) as first, socket.create_server((LOOPBACK, 0)) as second:
        port, tls_port = first.getsockname()[1], second.getsockname()[1]
    values = {
        "ROOT": root,
        "PEERS_HOME": PEERS_HOME,
        "SUITE": spec.name.rpartition("-")[2],
        "DIR": server_directory,
        "PORT": port,
        "TLS_PORT": tls_port,
        "SMALL": "x" * BODY_SIZES["/small"],
    }
    if origin:
        values |= {"ORIGIN_PORT": origin.port, "ORIGIN_TLS_PORT": origin.tls_port}
    for template in CONF_DIRECTORY.iterdir():
        (server_directory / template.name).write_text(Template(template.read_text()).safe_substitute(values))
    shutil.copy(root / "proxy-ca.both", server_directory / "mitmproxy-ca.pem")
    for name in "remap.config", "storage.config":  # Traffic Server requires these files
        (server_directory / name).touch()
    argv = [Template(word).safe_substitute(values) for word in shlex.split(spec.command)]
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env["PROXY_CONFIG_CONFIG_DIR"] = str(server_directory)
    pinned_argv = ["taskset", "-c", ",".join(map(str, cpus)), *argv]
    with (
        (server_directory / "log").open("w") as log,
        run_process(pinned_argv, cwd=server_directory, env=env, stdout=log, stderr=log) as process,
    ):
        for _ in range(TIMEOUT_SECONDS * 20):
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, port)) == 0:
                    break
            if process.poll() is not None:
                raise BenchmarkError(
                    f"exited with {process.returncode}: {(server_directory / 'log').read_text()[-300:]!r}"
                )
            time.sleep(0.05)
        else:
            raise BenchmarkError(f"no connection to port {port} within {TIMEOUT_SECONDS} s")
        ca = server_directory / "state/ca.pem" if spec.role == "product" else root / "proxy-ca.pem"
        yield Server(spec, process.pid, port, tls_port if spec.role == "reverse" else port, ca)


class Client:
    """Reaches the origin through one proxy, over plain HTTP or intercepted TLS."""

    def __init__(self, proxy: Server, origin: Server, tls: bool) -> None:
        self.proxy = proxy
        self.host = f"localhost:{origin.tls_port}" if tls else f"{LOOPBACK}:{origin.port}"
        self.prefix = "" if tls else f"http://{self.host}"
        # Trusting only the proxy's CA shows that the proxy really intercepts.
        self.context = ssl.create_default_context(cafile=proxy.ca) if tls else None
        if self.context:
            # OpenSSL's usual first choice. Systems configure others, which change a handshake's cost.
            self.context.set_ecdh_curve("X25519")

    def format_request(self, path: str, *fields: str, body: str = "") -> bytes:
        """Returns a GET, or a POST of the JSON `body`, with the header lines in `fields`."""
        if body:
            fields += ("Content-Type: application/json", f"Content-Length: {len(body)}")
        start_line = f"{'POST' if body else 'GET'} {self.prefix}{path} HTTP/1.1"
        return "\r\n".join([start_line, f"Host: {self.host}", *fields, "", body]).encode()

    def open_connection(self) -> socket.socket:
        """A TCP connection, past the CONNECT where one is needed."""
        sock = socket.create_connection(
            (LOOPBACK, self.proxy.tls_port if self.context else self.proxy.port), TIMEOUT_SECONDS
        )
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.context and self.proxy.spec.role != "reverse":
            sock.sendall(f"CONNECT {self.host} HTTP/1.1\r\nHost: {self.host}\r\n\r\n".encode())
            with HTTPResponse(sock, method="CONNECT") as response:
                response.begin()
                if response.status != 200:
                    raise BenchmarkError(f"CONNECT returned {response.status}")
        return sock

    def send_request(self, path: str) -> socket.socket:
        sock = (
            self.context.wrap_socket(self.open_connection(), server_hostname="localhost")
            if self.context
            else self.open_connection()
        )
        sock.sendall(self.format_request(path))
        return sock

    def fetch_path(self, path: str) -> bytes:
        with self.send_request(path) as sock, HTTPResponse(sock) as response:
            response.begin()
            body = response.read()
        if response.status != 200 or len(body) != BODY_SIZES.get(path, len(body)):
            raise BenchmarkError(f"{path} returned {response.status} with {len(body)} bytes")
        return body


def run_relay(listener: socket.socket, client: Client, stop: threading.Event) -> None:
    """Sends the CONNECT that wrk cannot, then copies bytes in both directions until `stop` is set."""
    pairs: dict[int, tuple[socket.socket, socket.socket]] = {}
    buffer = memoryview(bytearray(1 << 18))
    with listener, select.epoll() as poll, ExitStack() as sockets:
        poll.register(listener, select.EPOLLIN)
        while not stop.is_set():
            for fd, _ in poll.poll(0.1):
                if fd == listener.fileno():
                    client_socket = sockets.enter_context(listener.accept()[0])
                    proxy_socket = sockets.enter_context(client.open_connection())
                    for source, sink in (client_socket, proxy_socket), (proxy_socket, client_socket):
                        source.settimeout(None)
                        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        source.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", TIMEOUT_SECONDS, 0))
                        pairs[source.fileno()] = source, sink
                        poll.register(source, select.EPOLLIN)
                    continue
                source, sink = pairs[fd]
                with suppress(OSError):
                    if size := source.recv_into(buffer):
                        sink.sendall(buffer[:size])
                        continue
                poll.unregister(fd)
                with suppress(OSError):
                    sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def open_load_endpoint(client: Client) -> Iterator[str]:
    """The URL at which a load generator reaches the origin through the client's proxy."""
    if not client.context:
        yield f"http://{LOOPBACK}:{client.proxy.port}"
        return
    listener, stop = socket.create_server((LOOPBACK, 0)), threading.Event()
    url = f"https://localhost:{listener.getsockname()[1]}"
    with ThreadPoolExecutor(1) as pool:
        relay_future = pool.submit(run_relay, listener, client, stop)
        try:
            yield url
        finally:
            stop.set()
            relay_future.result()


def run_wrk(client: Client, requests: list[bytes], size: int, connections: int, seconds: int) -> dict[str, int]:
    """Sends `requests` in turn on keep-alive connections, and checks that each gets a 200 of `size` bytes."""
    with open_load_endpoint(client) as url, tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"\0".join(requests))
        argv = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            f"--timeout={TIMEOUT_SECONDS}s",
            "-s",
            str(CONF_DIRECTORY / "load.lua"),
        ]
        argv += [url, "--", file.name, str(size)]
        output = subprocess.run(argv, capture_output=True, check=True, timeout=seconds + TIMEOUT_SECONDS).stdout
    result: dict[str, int] = json.loads(output.splitlines()[-1])
    if result["wrong"] or result["socket"] or not result["requests"]:
        raise BenchmarkError(
            "{wrong} wrong responses and {socket} socket errors in {requests} requests".format(**result)
        )
    return result


@contextmanager
def prepare_benchmark(pin: bool = True) -> Iterator[tuple[Path, set[int], set[int]]]:
    """A directory with certificates and a download, the proxy's cores, and the cores for all else."""
    for signum in signal.SIGTERM, signal.SIGHUP:
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    cpus = os.sched_getaffinity(0)
    proxy_cpus = {max(cpus)} if pin else cpus
    load_cpus = cpus - proxy_cpus or cpus
    os.sched_setaffinity(0, load_cpus)
    with tempfile.TemporaryDirectory(prefix="overhead-") as directory:
        root = Path(directory)
        create_certificates(root, "origin")
        create_certificates(root, "proxy")
        (root / "bulk").write_bytes(os.urandom(BODY_SIZES["/bulk"]))
        yield root, proxy_cpus, load_cpus
