"""SeaweedFS as the S3 server, with one identity that may write and one that may only read."""

import json
import os
import secrets
import socket
import subprocess
import time
from pathlib import Path

import fsspec
import pytest

from tests.support.ports import free_port
from tests.support.processes import preload

pytest.register_assert_rewrite("tests.store")
preload("s3fs")


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.keys = {
            name: (secrets.token_hex(10).upper(), secrets.token_hex(20)) for name in ("writer", "reader")
        }
        actions = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions[name]}
            for name, (key, secret) in self.keys.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = [
            f"-{part}.port{kind}={free_port()}"
            for part in ("master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        command = [
            *(os.environ["WEED"], "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *ports),
            *(
                "-master.telemetry=false",
                "-master.volumeSizeLimitMB=1024",
                "-volume.max=16",
                "-volume.minFreeSpace=0",
            ),
            *("-s3", f"-s3.config={folder}/s3.json", f"-s3.port={self.port}", f"-s3.port.grpc={free_port()}"),
            *(
                "-s3.port.iceberg=0",
                f"-s3.localSocket={folder}/s3.sock",
                f"-filer.localSocket={folder}/filer.sock",
            ),
        ]
        self.ports = [word.partition("=")[2] for word in command if ".port.grpc=" in word]
        with open(folder / "log", "wb") as log:  # it ends with this process, however that ends
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command], stdout=log, stderr=log, cwd=folder
            )

    def environment(self, identity="writer"):
        key, secret = self.keys[identity]
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def wait(self):
        deadline = time.monotonic() + 90
        while True:
            assert self.process.poll() is None and time.monotonic() < deadline, (
                self.folder / "log"
            ).read_text()
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.1)


@pytest.fixture(scope="session", autouse=True)
def server(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], (
        "run .ci/lane store"
    )
    made = Server(tmp_path_factory.mktemp("s3"))
    try:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            del os.environ[name]
        os.environ.update(made.environment())
        made.wait()
        fsspec.filesystem("s3").mkdir("bucket")
        yield made
    finally:
        made.process.kill()
        made.process.wait(30)
        for port in made.ports:  # it has no option that moves these
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()


@pytest.fixture
def store():
    return f"s3://bucket/{secrets.token_hex(4)}/run"
