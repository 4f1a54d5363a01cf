"""Fetching images by URL, from listeners on loopback. No name is looked up for real."""

import contextlib
import gzip
import socket
import socketserver
import ssl
import subprocess
import threading
import time
import tracemalloc

import pytest

from llama_serve.api.core import image_fetch
from llama_serve.api.http.addresses import is_public
from llama_serve.config.limits import MAX_IMAGE_BYTES
from llama_serve.errors import InputError

FILE = b"\x89PNG" + bytes(range(256)) * 1000
PUBLIC = "93.184.216.34"  # Only a mock ever sees it: `site` turns every connection to loopback.


def reply(body=FILE, status="200 OK", **headers):
    lines = [f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items()]
    return f"HTTP/1.1 {status}\r\n{''.join(lines)}\r\n".encode() + body


def redirect(location):
    return reply(b"", "302 Found", Location=location)


class Site(socketserver.ThreadingTCPServer):
    """Answers with `replies` in turn, and then repeats the last. A function writes for itself."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.replies, self.requests, self.tls = [reply()], [], None
        self.names, self.looked_up, self.dialled = {}, [], []

    def finish_request(self, sock, _):
        with (
            contextlib.suppress(OSError),
            self.tls.wrap_socket(sock, server_side=True) if self.tls else sock as stream,
        ):
            self.requests.append(stream.recv(2**16).decode("latin-1"))
            answer = self.replies.pop(0) if self.replies[1:] else self.replies[0]
            answer(stream) if callable(answer) else stream.sendall(answer)


@pytest.fixture(autouse=True)
def site(monkeypatch):
    """The whole network: names resolve by `site.names`, and every connection reaches the site."""

    def look_up(host, port, **_):
        site.looked_up.append(host)
        return [(0, 0, 0, "", (each, port)) for each in site.names.get(host, [PUBLIC])]

    def dial(address, timeout):
        site.dialled.append(address)
        sock = socket.socket()
        sock.settimeout(timeout)
        sock.connect(site.server_address)
        return sock

    with Site() as site:
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setattr(socket, "create_connection", dial)
        threading.Thread(target=site.serve_forever, args=[0.002], daemon=True).start()
        yield site
        site.shutdown()


def fetch(url="http://a.test/x.png?secret", hosts=("a.test",), timeout_s=60):
    return image_fetch.fetch_image(url, hosts, time.monotonic() + timeout_s)


def refusal(*args, **kwargs):
    with pytest.raises(InputError, match=r"^is at a URL") as raised:
        fetch(*args, **kwargs)
    assert "secret" not in str(raised.value)
    return str(raised.value)


def test_a_file_comes_with_no_proxy_and_no_credentials(site, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine a.test login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", "http://proxy.test:3128")
    site.replies = [reply(b"", "302 Found", Location="/é b?c", Set_Cookie="a=b"), reply()]
    assert fetch("http://a.test/x.png?q=1#part") == FILE
    assert site.looked_up == ["a.test"] * 2 and site.dialled == [(PUBLIC, 80)] * 2
    assert site.requests[0].startswith("GET /x.png?q=1 HTTP/1.1\r\nHost: a.test\r\n")
    names = {line.partition(":")[0] for line in site.requests[1].strip().split("\r\n")[1:]}
    assert names == {"Host", "Accept", "Accept-Encoding", "User-Agent"}


@pytest.mark.parametrize(
    ("url", "entry", "host", "port"),
    [
        ("HTTP://A.Test./x", "a.test", "a.test", 80),
        ("http://a.test:80", "A.TEST.", "a.test", 80),
        ("http://a.test:81/x", "a.test:81", "a.test", 81),
        ("http://a.test:81/x", "a.test:*", "a.test", 81),
        ("http://b.a.test/x", "*.a.test", "b.a.test", 80),
        ("http://a.test\\@b.test/x", "a.test", "a.test", 80),
        ("http://[::1]/x", "[::1]", "::1", 80),
        ("http://[::1]:81/x", "[::1]:81", "::1", 81),
    ],
)
def test_the_listed_host_is_the_one_that_is_reached(site, url, entry, host, port):
    assert fetch(url, ["other.test", entry]) == FILE
    assert (site.looked_up, site.dialled) == ([host], [(PUBLIC, port)])


REFUSED = {
    "http://b.test/?secret": "is on b.test, which --image_hosts does not list",
    "http://a.test:81/": "is on a.test:81,",
    "http://a.test:0/": "is on a.test:0,",
    "https://a.test:80/": "is on a.test:80,",
    "http://a.test.b.test/": "does not list",
    "http://b.test\\.a.test/": "is on b.test,",
    "http://b.test\\@a.test/": "is on b.test,",
    "http://b.test#.a.test/": "is on b.test,",
    "http://b.test?.a.test/": "is on b.test,",
    "http://a.test:secret@b.test/": "user name",
    "http://me:secret@a.test/": "user name",
    "http://b.test%00.a.test/": "valid",
    "http://b.test .a.test/": "valid",
    "http://*.a.test/": "valid",
    "http://a.test:99999/?secret": "valid",
    "file://a.test/x.png": "neither http:// nor https://",
    "ftp://a.test/x.png": "neither",
    "http://a.test/" + "x" * 20_000: "more than 16384 characters",
}


@pytest.mark.parametrize("url", REFUSED, ids=lambda url: url[:40])
def test_any_other_url_is_refused_first_and_as_a_redirect(site, url):
    hosts = ["a.test", "*.a.test"]
    assert REFUSED[url] in refusal(url, hosts)
    assert not site.looked_up and not site.dialled
    site.replies = [redirect(url), reply()]
    assert "redirects to" in (message := refusal(hosts=hosts)) and REFUSED[url] in message
    assert site.looked_up == ["a.test"] and len(site.dialled) == 1


def test_no_list_means_no_network_and_no_list_opens_a_path(site, tmp_path):
    assert "this server fetches none" in refusal(hosts=[])
    (path := tmp_path / "x.png").write_bytes(FILE)
    for url in (str(path), path.as_uri(), "x.png", "//a.test/x.png", ""):
        assert "neither" in refusal(url, ["*:*"])
    assert not site.looked_up and not site.dialled


def test_only_an_exact_name_may_lead_to_a_private_address(site):
    site.names = {"a.test": ["127.0.0.1"], "b.test": ["127.0.0.1", PUBLIC]}
    for entries in (["*"], ["?.test"], ["*", "a.test:81"]):
        assert "private address" in refusal(hosts=entries)
    assert fetch("http://b.test/", ["*"]) == FILE and site.dialled == [(PUBLIC, 80)]
    site.replies = [redirect("http://a.test/"), reply()]
    assert "redirects to one that leads to a private" in refusal("http://b.test/", ["*"])
    assert fetch(hosts=["*", "a.test:*"]) == FILE and site.dialled[-1] == ("127.0.0.1", 80)


def test_which_addresses_are_public():
    local = """
    0.0.0.0 127.0.0.2 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1 :: ::1
    fe80::1%eth0 fd00::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::
    """
    assert not [*filter(is_public, local.split())]
    assert all(map(is_public, [PUBLIC, f"::ffff:{PUBLIC}", "2606:2800:220:1::1"]))


def test_redirects_are_bounded(site):
    site.replies = [*[redirect("again")] * image_fetch.MAX_REDIRECTS, reply()]
    assert fetch() == FILE
    site.replies = [redirect("again")]
    assert "redirects more than 5 times" in refusal()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (reply(b"secret", "404 secret"), "status 404"),
        (reply(b"secret", Content_Length=100), "cut short"),
        (reply(b"secret", Content_Encoding="gzip"), "damaged"),
        (reply(b"secret\r\n", Transfer_Encoding="chunked"), "damaged"),
        (reply(b"", Content_Length=MAX_IMAGE_BYTES + 1), "limit of 32 MiB"),
        (redirect("http://[secret"), "damaged"),
        (b"HTTP/1.1 500 Oh\r\nsecret\r\n\r\n", "status 500"),
        (b"secret\r\n", "damaged"),
        (b"", "cut short"),
    ],
)
def test_a_bad_reply_is_named_and_never_quoted(site, caplog, answer, cause):
    site.replies = [answer]
    assert cause in refusal() and "secret" not in caplog.text


def test_the_size_is_bounded_as_sent_and_decompressed(site, monkeypatch):
    monkeypatch.setattr(image_fetch, "MAX_IMAGE_BYTES", len(FILE))
    for pack, encoding in ((bytes, "identity"), (gzip.compress, "gzip")):
        site.replies = [reply(pack(f), Content_Encoding=encoding) for f in (FILE, FILE + b"x")]
        assert fetch() == FILE and "limit" in refusal()
    bomb = gzip.compress(gzip.compress(bytes(2**24), 1))
    site.replies = [reply(bomb, Content_Encoding="gzip, gzip")]
    tracemalloc.start()
    message, (_, peak) = refusal(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "limit" in message and peak < 2**22


@pytest.mark.timeout(60)
@pytest.mark.parametrize("opening", [b"HTTP/1.1 200 OK\r\nA: ", reply(b"")])
def test_a_dripping_server_cannot_stretch_the_deadline(site, opening):
    def drip(stream):
        stream.sendall(opening)
        while stream.send(b"x"):
            time.sleep(0.01)

    site.replies = [drip]
    assert "ran out" in refusal(timeout_s=0.15)


@pytest.mark.timeout(60)
def test_a_lookup_cannot_stretch_the_deadline(site, monkeypatch):
    assert "ran out" in refusal(timeout_s=0) and not site.looked_up
    is_over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: is_over.wait(100))
    assert "ran out" in refusal(timeout_s=0.05)
    is_over.set()


def test_https_checks_the_certificate_against_the_name(site, monkeypatch, tmp_path):
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=DNS:a.test"
    files = ["-keyout", key := tmp_path / "key", "-out", certificate := tmp_path / "certificate"]
    subprocess.run(["openssl", *options.split(), *files], check=True, capture_output=True)
    site.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    site.tls.load_cert_chain(certificate, key)
    site.replies = [reply(Content_Length=len(FILE))]
    assert "certificate verify failed" in refusal("https://a.test/")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(image_fetch, "_tls_context", image_fetch._tls_context.__wrapped__)
    assert fetch("https://a.test/") == FILE
    assert "Host: a.test\r\n" in site.requests[0] and site.dialled[-1] == (PUBLIC, 443)
    assert "mismatch" in refusal("https://b.test/", ["b.test"])
