"""`index.json`, which says what an index folder holds. Reading it needs no model and no search library."""

from dataclasses import asdict, dataclass
from pathlib import Path

from memsearcher.errors import UserError
from memsearcher.files import read_record, write_record
from memsearcher.retrieval.encoder import EncoderSettings

MANIFEST = "index.json"


@dataclass(frozen=True)
class Manifest:
    num_passages: int
    encoder: EncoderSettings | None  # None for BM25.

    def save(self, folder: Path) -> None:
        write_record(folder / MANIFEST, {"kind": "flat" if self.encoder else "bm25", **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            raise UserError(
                f"{folder} is not an index folder: it has no {MANIFEST}. "
                "Build one with `memsearcher index build CORPUS --out DIR`, or give a retriever's http:// URL."
            )
        fields = read_record(folder / MANIFEST)
        return cls(fields["num_passages"], fields["encoder"] and EncoderSettings(**fields["encoder"]))
