"""What to send."""

from pydantic import Field

from tokenrig.plan.values import Section, Tokens


class Workload(Section):
    tokenizer: str | None = Field(None, min_length=1)
    trust_remote_code: bool = False
    input_tokens: Tokens = 128
    output_tokens: Tokens = 64
