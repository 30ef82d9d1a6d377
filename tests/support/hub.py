"""What a scripted server needs to stand in for the Hugging Face hub."""

import hashlib

from aiohttp import web

COMMIT = "0" * 40


def file_response(body):
    """None is a file that the repository lacks."""
    if body is None:
        return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
    return web.Response(body=body, headers={"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": COMMIT})


def hub_variables(url, home):
    """They lead a command to the server at `url`, with its cache in `home`."""
    return {"HF_ENDPOINT": url, "HF_HOME": home, "HF_HUB_OFFLINE": 0, "no_proxy": "127.0.0.1"}
