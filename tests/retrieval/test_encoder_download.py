"""A model given by name is fetched by the real huggingface_hub client, from a local server."""

import hashlib
import json

from aiohttp import web
from support.commands import MEMSEARCHER, run
from support.hub import COMMIT, file_response, hub_variables
from support.retrieval import write_encoder
from support.servers import scripted_server
from support.world import write_corpus

from memsearcher.retrieval.manifest import Manifest


def test_an_encoder_is_fetched_by_name_with_its_pooling_and_no_other_weights(tmp_path):
    files = {file.name: file.read_bytes() for file in write_encoder(tmp_path / "encoder").iterdir()}
    files["modules.json"] = json.dumps([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]).encode()
    files["1_Pooling/config.json"] = b'{"pooling_mode_cls_token": true}'
    unwanted, fetched = {"pytorch_model.bin": b"pickled", "onnx/config.json": b"{}"}, set()
    served = files | unwanted

    async def handler(request):
        if request.path == "/api/models/maker/encoder/revision/main":
            return web.json_response({"id": "maker/encoder", "sha": COMMIT})
        if request.path == f"/api/models/maker/encoder/tree/{COMMIT}":
            return web.json_response(
                [
                    {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                    for name, body in served.items()
                ]
            )
        if (name := request.path.removeprefix(f"/maker/encoder/resolve/{COMMIT}/")) not in served:
            return web.Response(status=404)
        fetched.add(name)
        return file_response(served[name])

    with scripted_server(handler) as url:
        variables = hub_variables(url, tmp_path / "hf")
        build = [*MEMSEARCHER, "index", "build", write_corpus(tmp_path / "corpus.jsonl"), "--out", tmp_path / "index"]
        assert "maker/other is not a folder" in run(*build, "--encoder", "maker/other", **variables).refusal()
        run(*build, "--encoder", "maker/encoder", **variables).ok()
    assert fetched == set(files)
    assert Manifest.load(tmp_path / "index").encoder.pooling == "cls"
