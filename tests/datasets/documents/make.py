"""Write files/ from sources/, with pdflatex and LibreOffice. trams.html is its own source."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCES, FILES = (Path(__file__).resolve().with_name(name) for name in ("sources", "files"))


def export(kind: str, options: dict[str, object]) -> str:
    types = {str: "string", bool: "boolean", int: "long"}
    typed = {name: {"type": types[type(value)], "value": str(value).lower()} for name, value in options.items()}
    return f"{kind}:writer_{kind}_Export:{json.dumps(typed)}"


def main(scratch: Path) -> None:
    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), cwd=scratch, check=True, stdout=subprocess.DEVNULL)

    office = ("soffice", f"-env:UserInstallation={scratch.as_uri()}/profile", "--headless", "--convert-to")
    run(*office, export("pdf", {"EncryptFile": True, "DocumentOpenPassword": "secret"}), SOURCES / "handbook.fodt")
    (scratch / "handbook.pdf").rename(scratch / "locked.pdf")
    for kind in ("docx", "pdf", export("png", {"PixelWidth": 210, "PixelHeight": 297})):
        run(*office, kind, SOURCES / "handbook.fodt")
    run(*office, "pptx", SOURCES / "talk.fodp")
    for source in SOURCES.glob("*.tex"):
        run("pdflatex", "-interaction=batchmode", source)
    for file in scratch.iterdir():
        if file.suffix in (".pdf", ".docx", ".pptx"):
            shutil.copy(file, FILES)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
