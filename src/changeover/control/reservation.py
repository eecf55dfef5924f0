"""The address of a link, which engines are told before its Sender listens there."""

import ipaddress
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from functools import partial

from changeover.control import sockets
from changeover.control.address import TOKEN, cannot_listen, is_store, is_tcp, join, resolve, shown, split
from changeover.control.janitor import Janitor
from changeover.errors import ChangeoverError, UnsupportedError


def _remove(directory: str, janitor: Janitor, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child, as it exits
        shutil.rmtree(directory, ignore_errors=True)
        janitor.dismiss()


def reserve(address: str | None, token: str | None) -> tuple[str, str | None, Callable[[], None]]:
    """The address and token to tell everyone, and how to give the address up."""
    if address is None:
        directory = tempfile.mkdtemp(prefix="changeover-")
        return directory, None, partial(_remove, directory, Janitor(directory), os.getpid())
    if is_store(address):
        raise UnsupportedError(
            "connect drives its engines, so its address can't be a store. Publish there with a Sender, and "
            "give the engines a Receiver each, or run `changeover push STORE --follow --to URL...`."
        )
    if not is_tcp(address):
        raise ChangeoverError(f"The address is {shown(address)}. Give tcp://HOST:PORT, or none on one host.")
    if token is not None and not (isinstance(token, str) and token):
        raise ChangeoverError("The token must be text that isn't empty. Leave it out to have one made.")
    host, port = split(address, least_port=0)
    ip = resolve(host)
    if ipaddress.ip_address(ip).is_unspecified:
        raise ChangeoverError(
            f"Other hosts can't connect to {address}. Give the IP address of rank 0's host."
        )
    # Bound but not listening, it keeps the port for the Sender.
    holder = sockets.tcp(ip, 1)
    try:
        holder.bind((ip, port))
    except OSError as error:
        holder.close()
        raise cannot_listen(address, error) from error
    if token is None and not os.environ.get(TOKEN):
        token = secrets.token_urlsafe(32)
    return join(ip, holder.getsockname()[1]), token, holder.close
