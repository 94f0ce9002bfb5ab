"""Reading SQuAD's JSON layout."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from megabpdec.errors import UserError
from megabpdec.finetune.answers import Answer
from megabpdec.finetune.head import Example
from megabpdec.finetune.lines import read_lines
from megabpdec.finetune.settings import DataSettings


class _Answer(BaseModel):
    text: str
    answer_start: NonNegativeInt


class _Question(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    question: str
    answers: list[_Answer] | None = None


class _Paragraph(BaseModel):
    context: str
    qas: list[_Question]


class _Article(BaseModel):
    paragraphs: list[_Paragraph]


class _File(BaseModel):
    data: list[_Article]


def read_squad(path: Path, data: DataSettings, labelled: bool, allows_none: bool) -> Iterator[Example]:
    try:
        content = _File.model_validate_json("".join(read_lines(path, data.encoding)))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the file"
        raise UserError(f"{path} is not in SQuAD's layout ({where}: {problem['msg']}). Correct it.") from None

    seen = set()
    for paragraph in (paragraph for article in content.data for paragraph in article.paragraphs):
        for question in paragraph.qas:
            place = f"{path} question {question.id}"
            if question.id in seen:
                raise UserError(f"{place}: this id is used twice. Give each question its own.")
            seen.add(question.id)
            gold = [Answer(answer.text, answer.answer_start) for answer in question.answers or []]
            if labelled and not gold and not allows_none:
                raise UserError(f"{place} has no answer. For such questions, use the task squad2.")
            for text, start in gold:
                if not paragraph.context.startswith(text, start):
                    raise UserError(f"{place}: {text[:60]!r} is not at character {start}. Correct its answer_start.")
            yield Example(question.id, (question.question, paragraph.context), gold if labelled else None, place)
