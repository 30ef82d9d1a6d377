"""What the `index` commands do and print."""

import logging
from argparse import Namespace

from memsearcher.cli.tables import fields_text
from memsearcher.utils.errors import UserError

log = logging.getLogger(__name__)


def download(arguments: Namespace) -> None:
    from memsearcher.retrieval.authors_config import point_config_at
    from memsearcher.retrieval.wiki18 import download_wiki_18

    corpus, vectors = download_wiki_18(arguments.folder)
    if arguments.config:
        point_config_at(arguments.config, corpus, vectors)
    log.info("%s is ready. To serve it from little memory, run `memsearcher index compress` on it.", arguments.folder)


def build(arguments: Namespace) -> None:
    from memsearcher.retrieval.build import build_index

    build_index(
        arguments.corpus, arguments.out, arguments.encoder, arguments.vectors, arguments.link, arguments.workers
    )


def compress(arguments: Namespace) -> None:
    from memsearcher.retrieval.compress import compress_index

    print(fields_text(compress_index(arguments.folder, arguments.questions, arguments.probes), arguments.json))


def serve(arguments: Namespace) -> None:
    from memsearcher.retrieval.authors_config import open_config
    from memsearcher.retrieval.index import Index, SearchOptions
    from memsearcher.retrieval.server import serve
    from memsearcher.utils.http_server import listen

    if bool(arguments.folder) == bool(arguments.config):
        raise UserError("Give either an index folder or --config.")
    with listen(arguments.host, arguments.port) as listener:
        folder, options = arguments.folder, SearchOptions(arguments.exact, tuple(arguments.gpus), arguments.precision)
        if arguments.config:
            folder, options = open_config(arguments.config, options)
        index = Index(folder, options)
        told = (index.description["num_passages"], index.description["kind"], "GPUs" if options.gpus else "the CPU")
        log.info("Serving %d passages from the %s index on %s at http://%s:%d", *told, *listener.getsockname())
        serve(index, listener, arguments.cache_mb)
