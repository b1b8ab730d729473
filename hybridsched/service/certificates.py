"""A private authority, and the certificates that it signs for HTTPS and for Dask's mutual TLS."""

import contextlib
import datetime
import ipaddress
import os
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hybridsched.errors import InputError
from hybridsched.runtime.configuration import CA_FILE, CLUSTER_FILE
from hybridsched.storage.files import reading, replacing, writing

SERVER_FILE, WORKER_FOLDER = "server.pem", "worker"
_AUTHORITY_FILE = "authority.pem"
_DAYS, _SERVER_DAYS = 3650, 825  # Apple's systems refuse a server's certificate for longer
_PEM = serialization.Encoding.PEM


class _Pair(NamedTuple):
    key: Any
    certificate: x509.Certificate


def create(folder: Path, hosts: Sequence[str]) -> list[str]:
    """Make what is missing. With `hosts`, sign the server's anew. Gives the names that it has."""
    names = list(map(_name_of, hosts))
    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / WORKER_FOLDER).mkdir(0o700, exist_ok=True)
    server, cluster = folder / SERVER_FILE, folder / WORKER_FOLDER / CLUSTER_FILE
    if is_new := not (folder / _AUTHORITY_FILE).exists():
        if cluster.exists():
            if hosts or not server.exists():
                raise InputError(f"{folder / _AUTHORITY_FILE} is missing, so nothing can be signed")
            return [str(name.value) for name in _names_in(server)]
        _save(folder / _AUTHORITY_FILE, _sign("hybridsched authority", None, _DAYS))
    authority = _load(folder / _AUTHORITY_FILE)
    for path in (folder / CA_FILE, folder / WORKER_FOLDER / CA_FILE):
        if is_new or not path.exists():
            with replacing(path) as stream:
                stream.write(authority.certificate.public_bytes(_PEM))
    if not cluster.exists():
        _save(cluster, _sign("hybridsched cluster", authority, _DAYS))
    if is_new or hosts or not server.exists():
        names += _names_in(server) if server.exists() else _own_names()
        _save(server, _sign("hybridsched server", authority, _SERVER_DAYS, dict.fromkeys(names)))
    return [str(name.value) for name in _names_in(server)]


def _own_names() -> list[x509.GeneralName]:
    names = [_name_of("localhost"), _name_of("127.0.0.1")]
    with contextlib.suppress(InputError):
        names.append(_name_of(socket.gethostname()))
    return names


def _name_of(host: str) -> x509.GeneralName:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(host))
    with contextlib.suppress(UnicodeError):
        name = host.encode("idna").decode()
        if name and all(each.isalnum() or each in "-._*" for each in name):
            return x509.DNSName(name.lower())
    raise InputError(f"{host!r:.80} is no host name or IP address")


def _names_in(path: Path) -> list[x509.GeneralName]:
    extensions = _load(path).certificate.extensions
    lists = (x.value for x in extensions if isinstance(x.value, x509.SubjectAlternativeName))
    return [name for names in lists for name in names]


def _sign(
    title: str, authority: _Pair | None, days: int, names: Iterable[x509.GeneralName] = ()
) -> _Pair:
    """Only the server's has names, so a worker cannot pose as the server to users."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
    signer, is_authority = authority.key if authority else key, authority is None
    builder = x509.CertificateBuilder(
        issuer_name=authority.certificate.subject if authority else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=(now - datetime.timedelta(days=1)).replace(tzinfo=None),
        not_valid_after=(now + datetime.timedelta(days=days - 1)).replace(tzinfo=None),
    )
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        encipher_only=False,
        decipher_only=False,
    )
    extensions: list[tuple[x509.ExtensionType, bool]] = [
        (x509.BasicConstraints(is_authority, 0 if is_authority else None), True),
        (usage, True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
    ]
    if not is_authority:
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        extensions.append((x509.ExtendedKeyUsage(purposes[: 1 if names else 2]), False))
    if names:
        extensions.append((x509.SubjectAlternativeName(names), False))
    for extension, is_critical in extensions:
        builder = builder.add_extension(extension, is_critical)
    return _Pair(key, builder.sign(signer, hashes.SHA256()))


def _load(path: Path) -> _Pair:
    with reading(str(path)):
        data = path.read_bytes()
        try:
            key = serialization.load_pem_private_key(data, None)
            return _Pair(key, x509.load_pem_x509_certificate(data))
        except (ValueError, TypeError):
            raise InputError("does not hold a key and a certificate in PEM") from None


def _save(path: Path, pair: _Pair) -> None:
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    with replacing(path) as stream:
        os.fchmod(stream.fileno(), 0o600)
        stream.write(pair.certificate.public_bytes(_PEM) + pair.key.private_bytes(_PEM, *plain))
