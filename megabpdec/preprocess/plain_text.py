"""Documents in text that has no fields: lines, blocks, whole files, or the articles that WikiExtractor writes."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from megabpdec.readers.records import Record, SkipRecord
from megabpdec.readers.text_stream import MAX_RECORD, too_long


def blocks(lines: Iterable[Record]) -> Iterator[Record]:
    """The runs of lines between blank lines."""
    return (join(block) for is_blank, block in groupby(lines, _is_blank) if not is_blank)


def _is_blank(line: Record) -> bool:
    return isinstance(line.content, str) and (not line.content or line.content.isspace())


def join(lines: Iterable[Record]) -> Record:
    """The lines as one record, which is bad if any of them is."""
    texts: list[str] = []
    first, size = 1, 0
    for line in lines:
        first = first if texts else line.line
        size += line.size
        if isinstance(line.content, SkipRecord):
            return line
        if size > MAX_RECORD:
            return Record(first, size, too_long())
        texts.append(line.content)
    return Record(first, size + 1, "\n".join(texts).strip("\n"))


def wiki_articles(lines: Iterable[Record]) -> Iterator[Record]:
    """What stands between each `<doc ...>` line and its `</doc>`. The text around these tags is not XML."""
    start: Record | None = None
    article = Record(1, 0, "")
    for is_tag, run in groupby(lines, _is_doc_tag):
        if not is_tag:
            article = join(run)
            if start is None and not _is_blank(article):
                yield _broken(article, "the text is outside <doc> and </doc>")
            continue
        for tag in run:
            is_end = tag.content.startswith("</")
            if start is not None:
                yield _article_text(article, start.content) if is_end else _broken(start, "the article has no </doc>")
            start, article = None if is_end else tag, tag._replace(content="")
    if start is not None:
        yield _broken(start, "the article has no </doc>")


def _is_doc_tag(line: Record) -> bool:
    return isinstance(line.content, str) and (line.content.startswith('<doc id="') or line.content.rstrip() == "</doc>")


def _broken(record: Record, problem: str) -> Record:
    return record._replace(content=SkipRecord("broken article", f"{problem}. Run WikiExtractor again"))


def _article_text(article: Record, tag: str) -> Record:
    if isinstance(article.content, SkipRecord):
        return article
    if f'title="{article.content.strip()}"' in tag:  # a redirect has only its title
        return article._replace(content="")
    return article._replace(content=article.content.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&"))
