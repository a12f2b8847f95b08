"""Servers on the loopback address, as pytest fixtures: nginx, SeaweedFS's S3, and one that fails on request.

Import the fixtures into a conftest.py. Each server has `publish(folder)`, which returns the folder's URL, and `env`,
the variables that a client needs on top of `clean_environment()`.
"""

import contextlib
import http.client
import http.server
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest

LOOPBACK = "127.0.0.1"


def clean_environment() -> dict[str, str]:
    """This process's variables without any proxy, key or endpoint of the person who runs the tests."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith(("AWS_", "S3_", "WEED_"))
    }


def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def program(name: str, hint: str) -> str:
    """Finds a program by the variable of its name, such as WEED, or on the path."""
    path = os.environ.get(name.upper()) or shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not path:
        pytest.skip(f"needs {name}: {hint}")
    return path


@contextlib.contextmanager
def serving(command: list[str], folder: Path, port: int) -> Iterator[None]:
    log = folder / "output.log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=clean_environment(), stdout=output, stderr=output)

    def listens() -> bool:
        assert process.poll() is None, log.read_text()
        with socket.socket() as client:
            return client.connect_ex((LOOPBACK, port)) == 0

    try:
        wait_until(listens)
        yield
    finally:
        process.kill()
        process.wait()


class Nginx:
    """Serves https. /down/PATH redirects to plain http, and /moved/PATH to /PATH."""

    def __init__(self, folder: Path, port: int) -> None:
        self.folder = folder
        self.url = f"https://{LOOPBACK}:{port}"
        self.env = {"SSL_CERT_FILE": str(folder / "certificate.pem")}
        self.numbers = itertools.count()
        (folder / "www").mkdir()
        openssl = program("openssl", "apt-get install openssl")
        options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -keyout key.pem"
        options += f" -out certificate.pem -subj /CN=test -addext subjectAltName=IP:{LOOPBACK}"
        subprocess.run([openssl, *options.split()], cwd=folder, check=True, capture_output=True)
        temporary = " ".join(f"{kind}_temp_path tmp;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{
                {temporary}
                log_format paths $request_uri; access_log access.log paths;
                server {{
                    listen {LOOPBACK}:{port} ssl; ssl_certificate certificate.pem; ssl_certificate_key key.pem;
                    root www;
                    rewrite ^/moved(/.*) $1 redirect;
                    rewrite ^/down(/.*) http://{LOOPBACK}:{port}$1 redirect;
                }}
            }}""")

    def publish(self, folder: Path) -> str:
        name = f"set{next(self.numbers)}"
        (self.folder / "www" / name).symlink_to(folder)
        return f"{self.url}/{name}"

    def requests(self, url: str) -> list[str]:
        """The files below `url` that were asked for."""
        prefix = urlsplit(url).path + "/"
        lines = (self.folder / "access.log").read_text().splitlines()
        return [unquote(line.removeprefix(prefix)) for line in lines if line.startswith(prefix)]


@pytest.fixture(scope="session")
def nginx(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Nginx]:
    command = program("nginx", "apt-get install nginx-light")
    folder, [port] = tmp_path_factory.mktemp("nginx"), free_ports(1)
    server = Nginx(folder, port)
    with serving([command, "-p", str(folder), "-c", "nginx.conf"], folder, port):
        yield server


class S3:
    """The bucket "private" takes the keys in `env`, and "public" takes none."""

    KEY_ID, SECRET = "TESTKEYID", "test/secret+key"

    def __init__(self, port: int, filer_port: int) -> None:
        self.filer_port = filer_port
        self.numbers = itertools.count()
        self.anonymous_env = {"AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}"}
        self.env = self.anonymous_env | {"AWS_ACCESS_KEY_ID": self.KEY_ID, "AWS_SECRET_ACCESS_KEY": self.SECRET}

    def put(self, path: str, content: bytes) -> bool:
        # Through the filer, which needs no signature.
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.filer_port, timeout=60)) as connection:
            connection.request("PUT", quote(f"/buckets/{path}"), content)
            return connection.getresponse().status == 201

    def publish(self, folder: Path, bucket: str = "private") -> str:
        prefix = f"{bucket}/set{next(self.numbers)}/{folder.name}"
        for path in folder.rglob("*"):
            assert path.is_dir() or self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"s3://{prefix}"


@pytest.fixture(scope="session")
def s3(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3]:
    weed = program("weed", "install seaweedfs from conda-forge, and set WEED if it is not on the path")
    folder = tmp_path_factory.mktemp("s3")
    keys = [{"accessKey": S3.KEY_ID, "secretKey": S3.SECRET}]
    identities = [
        {"name": "reader", "credentials": keys, "actions": ["Read"]},
        {"name": "anonymous", "actions": ["Read:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ["master", "volume", "filer", "s3"] for kind in ["", ".grpc"]]
    ports = dict(zip(names, free_ports(len(names))))
    options = f"server -dir=. -ip={LOOPBACK} -ip.bind={LOOPBACK} -master.telemetry=false -master.volumeSizeLimitMB=16"
    options += " -master.raftHashicorp -master.electionTimeout=500ms -volume.max=64 -volume.minFreeSpace=0"
    options += " -filer.localSocket=filer.sock -s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.localSocket=s3.sock"
    # Small files stay in the filer, and so do not wait the 15 seconds that a new master takes to hand out volumes.
    options += " -filer.saveToFilerLimit=1000000"
    command = [weed, *options.split(), *(f"-{name}={port}" for name, port in ports.items())]
    with serving(command, folder, ports["s3.port"]):
        server = S3(ports["s3.port"], ports["filer.port"])
        wait_until(lambda: server.put("private/ready", b"ready"))
        yield server
    for name, port in ports.items():  # no option moves these
        Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


class FaultyServer(http.server.ThreadingHTTPServer):
    """Serves http. `faults[file name]` lists what becomes of the next requests for that file.

    A fault is a status, a status with headers and a body, a URL to redirect to, or one of "drop", "stall", "damage"
    and "endless".
    """

    def __init__(self) -> None:
        super().__init__((LOOPBACK, 0), FaultyHandler)
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self.env: dict[str, str] = {}
        self.folders: list[Path] = []
        self.faults: dict[str, list[int | str | tuple[int, dict[str, object], str]]] = defaultdict(list)
        self.requests: list[FaultyHandler] = []
        self.closing = threading.Event()

    def publish(self, folder: Path) -> str:
        self.folders.append(folder)
        return f"{self.url}/{len(self.folders) - 1}"

    def count(self, name: str) -> int:
        return sum(request.name == name for request in self.requests)


class FaultyHandler(http.server.BaseHTTPRequestHandler):
    server: FaultyServer

    def do_GET(self) -> None:
        number, self.name = unquote(urlsplit(self.path).path)[1:].split("/", 1)
        path = self.server.folders[int(number)] / self.name
        faults = self.server.faults[self.name]
        fault = faults.pop(0) if faults else "" if path.exists() else 404
        self.time = time.time()
        self.server.requests.append(self)
        with contextlib.suppress(ConnectionError):
            if isinstance(fault, int):
                self.send_error(fault, explain=f"{self.path} {self.headers}")
            elif isinstance(fault, tuple):
                self.begin(*fault[:2])
                self.wfile.write(fault[2].encode())
            elif "://" in fault:
                self.begin(307, {"Location": fault, "Content-Length": 0})
            else:
                self.send_file(path, fault)

    def begin(self, status: int, headers: dict[str, object]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_file(self, path: Path, fault: str) -> None:
        content = bytearray(path.read_bytes())
        length = {} if fault == "endless" else {"Content-Length": len(content)}
        self.begin(200, {"Last-Modified": self.date_time_string(path.stat().st_mtime), **length})
        if fault == "damage":
            content[-1] ^= 1
        self.wfile.write(content[: len(content) // 2] if fault in ("drop", "stall") else content)
        if fault == "stall":
            self.server.closing.wait()
        while fault == "endless":
            self.wfile.write(bytes(1 << 20))

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def faulty_server() -> Iterator[FaultyServer]:
    with FaultyServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def faulty() -> Iterator[FaultyServer]:
    with faulty_server() as server:
        yield server
