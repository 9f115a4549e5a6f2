"""Downloads a model's safetensors files from the Hugging Face hub, and prints their folder.

A model that is already here needs no network. HF_ENDPOINT and HF_TOKEN mean what they do to the
hub's own client.
"""

import http.client
import json
import os
import re
import shutil
import sys
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class FetchError(Exception):
    pass


class KeepTokenOnHost(urllib.request.HTTPRedirectHandler):
    """The hub redirects to its storage, which must not see the token."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> urllib.request.Request | None:
        request = super().redirect_request(*args, **kwargs)
        if request is not None and (request.type, request.host) != (args[0].type, args[0].host):
            request.remove_header("Authorization")
        return request


def download(model: str, file: str, folder: Path) -> bool:
    """Returns False if the hub has no such file."""
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    request = urllib.request.Request(f"{endpoint}/{model}/resolve/main/{urllib.parse.quote(file)}")
    if token := os.environ.get("HF_TOKEN"):
        request.add_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.build_opener(KeepTokenOnHost).open(request, timeout=60) as response:
            size = response.length
            amount = "" if size is None else f" ({size / 2**20:.0f} MiB)"
            print(f"Downloading {model}/{file}{amount}", file=sys.stderr)
            with (folder / file).open("wb") as out:
                shutil.copyfileobj(response, out, 1 << 20)
                if size not in (None, out.tell()):
                    raise FetchError(f"the download of {file} broke off; try again")
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return False
        raise FetchError(
            f"the hub answered {error.code}; check the name, or set HF_TOKEN for a gated model"
        ) from error
    except (OSError, http.client.HTTPException) as error:
        raise FetchError(f"{error}; check the network and the disk, or give a folder") from error
    return True


def download_all(model: str, folder: Path) -> None:
    if download(model, SINGLE, folder):
        return
    if not download(model, INDEX, folder):
        raise FetchError("the hub has no safetensors weights by that name")
    try:
        shards = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FetchError(f"its {INDEX} is damaged") from error
    for shard in shards:
        if Path(shard).name != shard or not download(model, shard, folder):
            raise FetchError(f"its index lists {shard}, which the hub does not have")


def fetch(model: str) -> Path:
    if not NAME.fullmatch(model):
        raise FetchError("it is neither a folder nor a name such as distilbert/distilgpt2")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weightwire"
    folder = cache / model.replace("/", "--")
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        # The folder appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=cache, prefix=".partial-") as scratch:
            partial = Path(scratch) / "model"
            partial.mkdir()
            download_all(model, partial)
            if not folder.is_dir():
                partial.rename(folder)
    return folder


if __name__ == "__main__":
    try:
        print(fetch(sys.argv[1]))
    except (FetchError, OSError) as problem:
        sys.exit(f"cannot get the model '{sys.argv[1]}': {problem}")
