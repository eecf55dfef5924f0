"""Both ends of a TCP link prove that they have the token, which itself never travels.

    listener -> caller   the magic, and a nonce
    caller -> listener   a nonce, and its proof; its messages may follow at once
    listener -> caller   its proof, or zeros for a refusal

A proof is an HMAC-SHA256 over its maker's role and both nonces, so a recording is of no use on another link.
"""

import hmac
import secrets

_MAGIC = b"changeover/1\n"
_BYTES = 32


class Refusal(Exception):
    def __init__(self, reason: str, words: bytes = b"") -> None:
        super().__init__(reason)
        self.words = words
        """What to say before hanging up."""


class Handshake:
    def __init__(self, token: bytes, *, accepted: bool) -> None:
        self._token, self._accepted, self._nonces = token, accepted, secrets.token_bytes(_BYTES)
        self.opening = _MAGIC + self._nonces if accepted else b""
        self.awaited = 2 * _BYTES if accepted else len(_MAGIC) + _BYTES
        """How many bytes `hear` needs next."""
        self.answered = self.done = False

    def hear(self, heard: bytes) -> bytes:
        """What to say in reply."""
        wrong = "has another token; give both sides the same token= or CHANGEOVER_TOKEN"
        if self._accepted:
            self._nonces += heard[:_BYTES]
            if not hmac.compare_digest(heard[_BYTES:], self._proof(b"caller")):
                raise Refusal(wrong, bytes(_BYTES))
            self.done = True
            return self._proof(b"listener")
        if self.answered:
            if not hmac.compare_digest(heard, self._proof(b"listener")):
                raise Refusal(wrong)
            self.done = True
            return b""
        if not heard.startswith(_MAGIC):
            raise Refusal("is some other program; check the address's host and port")
        own, self._nonces = self._nonces, heard[len(_MAGIC) :] + self._nonces
        self.answered, self.awaited = True, _BYTES
        return own + self._proof(b"caller")

    def _proof(self, role: bytes) -> bytes:
        return hmac.digest(self._token, role + self._nonces, "sha256")
