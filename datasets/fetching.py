"""Downloading a dataset from its publisher."""

import http.client
import urllib.request
import zipfile
from pathlib import Path

from skelbbc.core.errors import DataError, UsageError, choose, reason
from skelbbc.core.files import atomic
from skelbbc.core.progress import log, track
from skelbbc.datasets import limits
from skelbbc.datasets.named import NAMED, how_to_get
from skelbbc.datasets.sources import data_home, prepare
from skelbbc.datasets.store import Store

MAX_BYTES = 2**30
TIMEOUT = 30  # seconds of silence


def fetch(name: str, url: str | None = None) -> Store:
    """Download a named set's archive, from `url` if it is given, and prepare it."""
    known = choose("dataset", name, NAMED)
    if not (address := url or known.url):
        raise DataError(f"{name} cannot be fetched. {how_to_get(name)}")
    if not address.lower().startswith(("http://", "https://")):
        raise UsageError(f"--url must start with http:// or https://. For a file, use `skelbbc data prepare {name}`.")
    path = data_home() / "downloads" / f"{name}.zip"
    if url or not path.exists():
        log.info("Downloading %s from %s. Its owners' terms apply.", known.title, address)
        try:
            with atomic(path) as partial:
                _download(address, partial)
        except DataError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DataError(
                f"{address}: the download failed ({reason(error)}). Try again, or get the archive in another way "
                f"and run `skelbbc data prepare {name} FILE`."
            ) from None
    try:
        return prepare(name, path, strict=True)
    except DataError:
        path.unlink()  # so that the next try downloads again
        raise


def _download(url: str, path: Path) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "skelbbc"})
    with urllib.request.urlopen(request, timeout=TIMEOUT) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length") or 0)
        limits.check(url, size, MAX_BYTES, "bytes")
        with track("Downloading", size or MAX_BYTES) as report:
            while block := response.read(2**16):
                file.write(block)
                limits.check(url, file.tell(), MAX_BYTES, "bytes or more")
                report(file.tell(), "")
            if file.tell() < size:
                raise ConnectionError(f"it ended after {file.tell():,} of {size:,} bytes")
    if not zipfile.is_zipfile(path):
        raise ValueError("the server did not send a zip archive")
