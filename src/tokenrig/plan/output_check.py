"""Prompts whose replies must hold some text, and must not hold other text."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from tokenrig.plan.values import Section, one_or_many

Texts = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=20), BeforeValidator(one_or_many)
]


class Question(Section):
    prompt: str = Field(min_length=1, max_length=1_000_000)
    expect: Texts = Field([])
    forbid: Texts = Field([])

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if not (self.expect or self.forbid):
            raise ValueError("give the text to expect, or the text to forbid")
        return self


def _switch_or_questions(value: Any) -> Any:
    """Validated first as the one or the other, so that an error is not told twice."""
    if isinstance(value, list | tuple):
        return TypeAdapter(Annotated[list[Question], Field(min_length=1, max_length=100)]).validate_python(value)
    try:
        return TypeAdapter(bool | None).validate_python(value)
    except ValueError:
        raise ValueError("expected true, false, or a list of {prompt, expect, forbid}") from None


OutputCheck = Annotated[list[Question] | bool | None, BeforeValidator(_switch_or_questions)]

# Each spans several KV blocks. The second can be answered only from its first blocks.
DEFAULT_QUESTIONS = [
    Question(
        prompt="This is a short quiz on the geography of Europe, written for pupils who are learning about countries, "
        "their rivers and their cities. Each question has one right answer, which is a single word. What is the "
        "capital of Germany? The capital of Germany is",
        expect=["Berlin"],
        forbid=["Berlin Berlin"],
    ),
    Question(
        prompt="Anna has a cat named Pepper. She lives with Pepper in a small house by the river, and each morning "
        "she walks over the bridge to the school where she works. In the evening she comes home and reads a book. "
        "What is the name of her cat? The name of her cat is",
        expect=["Pepper"],
        forbid=["Pepper Pepper"],
    ),
]
