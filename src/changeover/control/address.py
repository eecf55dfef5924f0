"""Where ranks meet: a directory of Unix sockets on one host, or the coordinator's TCP port."""

import contextlib
import errno
import hashlib
import hmac
import ipaddress
import logging
import os
import re
import secrets
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from changeover.control import relay, sockets
from changeover.control.event_loop import EventLoop
from changeover.control.janitor import Janitor
from changeover.control.messages import PROTOCOL, Contact, Hello, encode
from changeover.errors import ChangeoverError

TOKEN = "CHANGEOVER_TOKEN"
_MAX_TOKEN_CHARACTERS = 1024
_LOOPBACK = "127.0.0.1"
_log = logging.getLogger("changeover")


def is_tcp(address: object) -> bool:
    return isinstance(address, str) and address[:6].lower() == "tcp://"


def is_store(address: object) -> bool:
    return isinstance(address, str) and address.lower().startswith(("s3://", "file://"))


def shown(address: object) -> str:
    """For an error about it. A URL may have been given a password or a signature."""
    text = re.sub(r"(?s)://.*@", "://...@", repr(address))
    return re.sub(r"(?s)(://[^?#]*[?#]).*(.)", r"\1...\2", text)[:200]


def this_host() -> str:
    """The same for processes that can pass each other descriptors through an abstract Unix socket."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    parts = boot, socket.gethostname(), os.stat("/proc/self/ns/net").st_ino, os.geteuid()
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Address:
    """One rank's end. It owns the rank's event loop."""

    def __init__(self, timeout: float, host: str, token: bytes) -> None:
        self.loop, self.contact, self._token = EventLoop(timeout, token), Contact(host), token
        self.fingerprint = False, ""
        """Where no handshake proves the token: whether one was given, and its hash."""
        self.endpoint = secrets.token_hex(8)

    def listen(self, rank: int) -> None:
        """As a trainer rank."""
        raise NotImplementedError

    def connect(self, rank: int, contact: Contact | None = None) -> socket.socket | None:
        """To a trainer rank; with no `contact`, to the coordinator. None while nobody is listening."""
        raise NotImplementedError

    def connect_relay(self) -> socket.socket | None:
        """To this host's relay, which the first rank to ask starts. Raises OSError if there can be none."""
        raise NotImplementedError

    def own_ip(self) -> str:
        """The one by which other hosts reach this process; with no other host, loopback."""
        live = [
            one.frames.sock for one in self.loop.connections if one.remote and one.trusted and not one.gone
        ]
        return str(min((sock.getsockname()[0] for sock in live), key=sockets.is_loopback, default=_LOOPBACK))

    def publish(self) -> Contact:
        """How readers reach this trainer rank, which has met the coordinator."""
        return self.contact

    def listen_locally(self) -> Contact:
        if not self.contact.local:
            name = f"changeover-{secrets.token_hex(12)}"
            self.loop.listen(sockets.listening(socket.socket(socket.AF_UNIX), "\0" + name))
            self.contact = replace(self.contact, local=name)
        return self.contact

    def connect_locally(self, contact: Contact) -> socket.socket | None:
        with contextlib.suppress(PermissionError):
            return sockets.connect_unix("\0" + contact.local)
        return None

    def close(self) -> None:
        self.loop.close()


class Directory(Address):
    """It has one socket for each trainer rank."""

    def __init__(self, path: str | os.PathLike[str], timeout: float, token: str | None) -> None:
        super().__init__(timeout, "", b"")
        text = str(os.environ.get(TOKEN, "") if token is None else token)
        self.fingerprint = bool(token), hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
        self._directory, self._rank = Path(path).absolute(), 0
        self._janitor: Janitor | None = None
        if re.fullmatch(r"[\w.-]*:\d+", os.fspath(path)):
            _log.warning("The address %s is taken for a directory. For TCP, write tcp://%s.", path, path)
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise ChangeoverError(
                f"can't use {self} as the address ({error}); give a directory that you can write to"
            ) from error

    def __str__(self) -> str:
        return str(self._directory)

    def connect(self, rank: int, contact: Contact | None = None) -> socket.socket | None:
        try:
            with self._path(rank) as path:
                return sockets.connect_unix(path)
        except FileNotFoundError:
            return None
        except PermissionError:
            raise ChangeoverError(
                f"the trainer at {self} belongs to another user; use an address of your own"
            ) from None

    def listen(self, rank: int) -> None:
        if (other := self.connect(rank)) is not None:
            with other:
                raise ChangeoverError(
                    f"another Sender (pid {sockets.credentials(other)[0]}) is using {self}; "
                    "close it, or give each job an address of its own"
                )
        try:
            self._remove(rank)  # left when a whole container was killed
            with self._path(rank) as path:
                self.loop.listen(sockets.listening(socket.socket(socket.AF_UNIX), path))
                os.chmod(path, 0o600)
        except OSError as error:
            self.loop.close()
            raise ChangeoverError(
                f"can't listen in {self} ({error.strerror}); give a local directory that you can write to"
            ) from error
        self._rank, self._janitor = rank, Janitor(f"{self}/trainer-{rank}.sock")

    def close(self) -> None:
        if self._janitor is not None:
            self._remove(self._rank)
            self._janitor.dismiss()
        super().close()

    @contextlib.contextmanager
    def _path(self, rank: int) -> Iterator[str]:
        """A socket's path may have only 107 bytes, so go through a descriptor of the directory."""
        fd = os.open(self._directory, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{fd}/trainer-{rank}.sock"
        finally:
            os.close(fd)

    def _remove(self, rank: int) -> None:
        with contextlib.suppress(FileNotFoundError), self._path(rank) as path:
            os.unlink(path)


class Tcp(Address):
    """The coordinator listens at it. Each other trainer rank listens on the interface that leads there."""

    def __init__(self, text: str, timeout: float, token: str | None) -> None:
        self._name, self._port = split(text, least_port=1)
        token = os.environ.get(TOKEN) if token is None else token
        if not isinstance(token, str) or not 0 < len(token) <= _MAX_TOKEN_CHARACTERS:
            raise ChangeoverError(
                f"{text} needs a token; give both sides the same secret text of 1 to "
                f"{_MAX_TOKEN_CHARACTERS} characters, as token= or in {TOKEN}"
            )
        super().__init__(timeout, this_host(), token.encode(errors="surrogateescape"))
        self._ip = ""

    def __str__(self) -> str:
        return join(self._name, self._port)

    def listen(self, rank: int) -> None:
        if rank == 0:
            self._listen(self._coordinator_ip(), self._port)
            self.contact = replace(self.contact, port=self._port)

    def publish(self) -> Contact:
        if not self.contact.port:
            anywhere = ipaddress.ip_address(self._coordinator_ip()).is_unspecified
            ip = self._coordinator_ip() if anywhere else self.own_ip()
            self.contact = replace(self.contact, ip="" if anywhere else ip, port=self._listen(ip, 0))
        return self.listen_locally()

    def connect(self, rank: int, contact: Contact | None = None) -> socket.socket | None:
        if contact is None:
            return sockets.connect_tcp(self._coordinator_ip(), self._port, self.loop.timeout)
        if contact.host == self.contact.host:
            return self.connect_locally(contact)
        return sockets.connect_tcp(contact.ip or self._coordinator_ip(), contact.port, self.loop.timeout)

    def connect_relay(self) -> socket.socket | None:
        ip, port, timeout = self._coordinator_ip(), self._port, self.loop.timeout
        place = f"relay {self.contact.host} {ip} {port}".encode()
        name = f"\0changeover-{hmac.digest(self._token, place, 'sha256').hex()[:24]}"
        if (sock := sockets.connect_unix(name)) is not None:
            return sock
        try:
            listener = sockets.listening(socket.socket(socket.AF_UNIX), name)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # a neighbour is starting it
                return None
            raise
        with listener, contextlib.suppress(subprocess.TimeoutExpired):
            sock = sockets.connect_unix(name)
            relay.start(listener, ip, port, timeout, self._token, encode(Hello(PROTOCOL, "relay")))
        return sock

    def own_ip(self) -> str:
        """A rank behind a relay may have no TCP connection, so ask for the route. That sends nothing."""
        if not sockets.is_loopback(ip := super().own_ip()):
            return ip
        far = self._coordinator_ip()
        with socket.socket(socket.AF_INET6 if ":" in far else socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.connect((far, self._port))
            return str(sock.getsockname()[0])

    def _coordinator_ip(self) -> str:
        self._ip = self._ip or resolve(self._name)
        return self._ip

    def _listen(self, ip: str, port: int) -> int:
        try:
            listener = sockets.listening(sockets.tcp(ip, self.loop.timeout), (ip, port))
        except OSError as error:
            raise cannot_listen(join(ip, port), error) from error
        self.loop.listen(listener)
        return int(listener.getsockname()[1])


def cannot_listen(address: str, error: OSError) -> ChangeoverError:
    return ChangeoverError(
        f"can't listen at {address} ({error.strerror}); give an address of trainer rank 0's host, and a "
        "port that no other job uses"
    )


def split(address: str, least_port: int) -> tuple[str, int]:
    """With no host, it is loopback."""
    with contextlib.suppress(ValueError):
        url = urlsplit(address)
        plain = not (url.path.strip("/") or url.query or url.fragment or "@" in url.netloc)
        if plain and url.port is not None and url.port >= least_port:
            return url.hostname or _LOOPBACK, url.port
    raise ChangeoverError(
        f"the address is {shown(address)}; write tcp://HOST:PORT, with a port from {least_port} to 65535"
    )


def join(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def resolve(name: str) -> str:
    """IPv4 if it has both, so that every rank makes the same choice."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ChangeoverError(
            f"can't find the host {name!r:.200} ({error}); give the IP address of trainer rank 0's host"
        ) from error
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def address_of(address: str | os.PathLike[str], timeout: float, token: str | None) -> Address:
    if is_tcp(address):
        return Tcp(str(address), timeout, token)
    if not isinstance(address, str | os.PathLike) or not os.fspath(address) or "://" in os.fspath(address):
        raise ChangeoverError(
            f"the address is {shown(address)}; give the path of a directory, or tcp://HOST:PORT, or a store "
            "as s3://BUCKET/FOLDER or file:///FOLDER"
        )
    return Directory(address, timeout, token)
