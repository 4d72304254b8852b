"""Every URL here leads to this file's own server, or into its own folder."""

import http.server
import threading

import pytest

from specjax.errors import RequestError
from specjax.media import urls
from specjax.media.urls import UrlReader


@pytest.fixture
def site():
    """Its address, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/image")
            self.end_headers()
            self.wfile.write(b"pixels")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_data_urls():
    assert UrlReader().read("data:image/png;base64,cGl4\nZWxz") == b"pixels"
    for url, cause in (("data:image/png,pixels", "must have the form"), ("data:;base64,é", "not valid base64")):
        with pytest.raises(RequestError, match=cause):
            UrlReader().read(url)


def test_only_an_allowed_host_and_port_is_asked(site):
    address, asked = site
    for hosts, url in (((), address), (("127.0.0.1",), address), (("example",), f"example@{address}")):
        with pytest.raises(RequestError, match="--allowed-media-domains"):
            UrlReader(hosts).read(f"http://{url}/image")
    assert not asked
    assert UrlReader((address,)).read(f"http://{address}/image?size=2") == b"pixels"
    assert asked == ["/image?size=2"]


def test_a_redirect_is_not_followed_and_a_large_file_is_refused(site, monkeypatch):
    address, asked = site
    with pytest.raises(RequestError, match="302"):
        UrlReader((address,)).read(f"http://{address}/moved")
    assert asked == ["/moved"]
    monkeypatch.setattr(urls, "MAX_FETCHED_BYTES", 5)
    with pytest.raises(RequestError, match="larger than the limit"):
        UrlReader((address,)).read(f"http://{address}/image")


def test_only_files_within_the_allowed_folder_are_read(tmp_path):
    (folder := tmp_path / "shown").mkdir()
    (inside := folder / "my imäge").write_bytes(b"pixels")
    (outside := tmp_path / "shown too").write_bytes(b"private")
    (folder / "link").symlink_to(outside)
    assert UrlReader(folder=folder).read(inside.as_uri()) == b"pixels"
    refused = [outside, folder / "link", folder / ".." / outside.name, folder / "missing", folder]
    for reader, path in [(UrlReader(), inside), *((UrlReader(folder=folder), path) for path in refused)]:
        with pytest.raises(RequestError, match="--allowed-local-media-path"):
            reader.read(path.as_uri())
