"""The base class and field types that all sections of the format share."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    model_validator,
)
from pydantic_core import core_schema

T = TypeVar("T")
K = TypeVar("K")
REQUIRED: Any = ...


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value


def setting(default: Any, description: str, *, alias: str | None = None) -> Any:
    """Declare a key, with its default as a user would write it."""
    return Field(
        default, alias=alias, description=description, validate_default=default is not None
    )


def scalar(parse: Callable[[str], object], title: str, **schema: Any) -> GetPydanticSchema:
    """Annotate a type that is parsed from one YAML scalar. `parse` raises ValueError."""

    def validate(value: object) -> object:
        if isinstance(value, str):
            return parse(value)
        if isinstance(value, int):  # a default
            return parse(str(value))
        if value is None:
            raise ValueError("has no value; give it one, or remove it")
        raise ValueError(f"must be one value ({title}); quote text that starts with `{{` or `[`")

    return GetPydanticSchema(
        lambda _source, _handler: core_schema.no_info_plain_validator_function(validate),
        lambda _schema, _handler: {"title": title, "type": "string", **schema},
    )


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _one_or_many(schema: Any, handler: Any) -> dict[str, Any]:
    many = handler(schema)
    return {"anyOf": [many["items"], many]}


Table = Annotated[dict[K, T], BeforeValidator(lambda value: {} if value is None else value)]
Many = Annotated[tuple[T, ...], BeforeValidator(lambda value: () if value is None else value)]
OneOrMany = Annotated[
    tuple[T, ...], BeforeValidator(_listed), GetPydanticSchema(None, _one_or_many)
]
