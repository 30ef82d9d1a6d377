"""The baseline for retriever.py, with the authors' design: all in memory, float32, and one query at a time.

python scripts/bench/serial_retriever.py INDEX_FOLDER PORT
"""

import sys
from pathlib import Path

import faiss
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from memsearcher.retrieval.encoder import Encoder
from memsearcher.retrieval.manifest import Manifest
from memsearcher.retrieval.server import SearchRequest
from memsearcher.retrieval.store import PassageStore
from memsearcher.retrieval.vectors import VECTORS


def main(folder: Path, port: int) -> None:
    encoder, index = Encoder(Manifest.load(folder).encoder), faiss.read_index(str(folder / VECTORS))
    faiss.omp_set_num_threads(1)  # Faster for one query: FAISS's idle threads would spin while torch's work.
    passages, app = [vars(passage) for passage in PassageStore(folder)], FastAPI()

    @app.post("/search")
    async def search(request: SearchRequest) -> JSONResponse:
        (rows,) = index.search(encoder.queries([request.query]), request.top_n)[1]
        return JSONResponse([passages[row] for row in rows])

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
