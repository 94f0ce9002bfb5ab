"""Write the prose of Python's language reference and standard-library docstrings as JSON Lines."""

import ast
import json
import random
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "lib2to3"}
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def docstrings() -> Iterator[str]:
    """The standard library's docstrings. The files are parsed, because importing some of them has side effects."""
    library = Path(sysconfig.get_path("stdlib"))
    warnings.simplefilter("ignore")
    for path in sorted(library.rglob("*.py")):
        if not NOT_PROSE & set(path.relative_to(library).parts):
            nodes = ast.walk(ast.parse(path.read_bytes()))
            yield from (ast.get_docstring(node) or "" for node in nodes if isinstance(node, DOCUMENTED))


def is_prose(paragraph: str) -> bool:
    letters = sum(character.isalpha() or character == " " for character in paragraph)
    return len(paragraph) > 30 and letters > 0.9 * len(paragraph)


def main(output: Path) -> None:
    paragraphs = {" ".join(part.split()) for text in [*topics.values(), *docstrings()] for part in text.split("\n\n")}
    prose = sorted(filter(is_prose, paragraphs))
    random.Random(0).shuffle(prose)  # the last documents are the validation data, and should resemble the rest
    output.write_text("".join(json.dumps({"text": paragraph}) + "\n" for paragraph in prose))
    print(f"{len(prose):,} paragraphs, {sum(map(len, prose)):,} characters")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
