"""How a client reaches its servers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from ._address import is_local

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 30.0
DEFAULT_MAX_ATTEMPTS = 4

# Servers allow a ping every 5 s.
_PING_INTERVAL_MS = 10_000
_ANSWER_TIMEOUT_MS = 5_000


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Turns on TLS. Certificates and keys are PEM text, not the names of files.

    Attributes:
        root_certificates: The authorities to trust, in place of gRPC's public ones.
        certificate_chain: For mutual TLS, with `private_key`.
        server_name: The name in the server's certificate, if it is not the address's host.
    """

    root_certificates: bytes | None = field(default=None, repr=False)
    certificate_chain: bytes | None = field(default=None, repr=False)
    private_key: bytes | None = field(default=None, repr=False)
    server_name: str | None = None

    def __post_init__(self) -> None:
        for name in ("root_certificates", "certificate_chain", "private_key"):
            pem = getattr(self, name)
            if pem is not None and not (isinstance(pem, bytes) and b"-----BEGIN" in pem):
                raise ValueError(f"{name} needs PEM text as bytes, such as Path(file).read_bytes()")
        if (self.certificate_chain is None) != (self.private_key is None):
            raise ValueError("mutual TLS needs both certificate_chain and private_key")


class ChannelSettings:
    """A client's options, checked, and also in the forms that grpcio takes."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        tls: Tls | None,
        token: str | None,
        max_attempts: int,
        shared_memory: str | None,
        allow_plaintext_tokens: bool,
    ) -> None:
        self.addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        self.tls = tls
        self.token = token
        self.max_attempts = max_attempts
        self.shared_memory = shared_memory
        self.allow_plaintext_tokens = allow_plaintext_tokens
        self._check()
        self.metadata: tuple[tuple[str, str], ...] = ()
        if token:
            self.metadata += (("authorization", f"Bearer {token}"),)
        if len(set(self.addresses)) > 1:
            # A server then refuses writes that the client's other servers would not see.
            self.metadata += (("tensorops-shared-store", "required"),)
        self._arguments: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.lb_policy_name", "round_robin"),
            # By default a client may take two minutes to reconnect to a restarted server.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 2000),
            # By default a name is looked up again only every 30 s, which a rolling update outruns.
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            # A frozen server's kernel keeps its connections open, so only a ping can detect it.
            # Pings go on between calls too, so that a write is not what finds out.
            ("grpc.keepalive_time_ms", _PING_INTERVAL_MS),
            ("grpc.keepalive_timeout_ms", _ANSWER_TIMEOUT_MS),
            ("grpc.http2.ping_timeout_ms", _ANSWER_TIMEOUT_MS),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_pings_without_data", 0),
            # That kernel also accepts connections. Despite its name, this limits the handshake.
            ("grpc.min_reconnect_backoff_ms", _ANSWER_TIMEOUT_MS),
            # By default all the clients of a process share one connection to each server.
            ("grpc.use_local_subchannel_pool", 1),
            # A channel that gets no calls while it is down would go idle, and never reconnect.
            ("grpc.client_idle_timeout_ms", 2**31 - 1),
        ]
        if tls and tls.server_name:
            self._arguments.append(("grpc.ssl_target_name_override", tls.server_name))

    def _check(self) -> None:
        if not self.addresses or not all(self.addresses):
            raise ValueError("addresses needs at least one HOST:PORT or unix:PATH, and none empty")
        if self.max_attempts < 1:
            raise ValueError(f"max_attempts is {self.max_attempts}, but needs to be at least 1")
        if (prefix := self.shared_memory) is not None:
            if not isinstance(prefix, str) or not re.fullmatch(r"/[^/\0]+", prefix):
                raise ValueError(
                    f"shared_memory is {prefix!r:.80}, but needs to be the server's "
                    "--shared-memory-prefix, such as '/rank'"
                )
            if (count := len(self.addresses)) > 1:
                raise ValueError(f"shared_memory needs one address, but there are {count}")
        if self.token and not all("!" <= character <= "~" for character in self.token):
            raise ValueError("token needs printable ASCII, with no space or line end")
        for address in self.addresses:
            if self.token and not (self.tls or self.allow_plaintext_tokens or is_local(address)):
                raise ValueError(
                    f"the token would go to {address} unencrypted; use TLS, or if a service mesh "
                    "encrypts, set allow_plaintext_tokens (--allow-plaintext-tokens on a command "
                    "line)"
                )

    @property
    def credentials(self) -> grpc.ChannelCredentials | None:
        if (tls := self.tls) is None:
            return None
        return grpc.ssl_channel_credentials(
            tls.root_certificates, tls.private_key, tls.certificate_chain
        )

    def arguments(self, address: str) -> list[tuple[str, int | str]]:
        # A proxy would connect to its own machine's loopback, and could read the token.
        return [*self._arguments, ("grpc.enable_http_proxy", int(not is_local(address)))]

    def open_channel(self, address: str) -> grpc.Channel:
        if (credentials := self.credentials) is None:
            return grpc.insecure_channel(address, self.arguments(address))
        return grpc.secure_channel(address, credentials, self.arguments(address))
