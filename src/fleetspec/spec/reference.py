"""The format described for editors and for people, both from the models."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from fleetspec.spec.model.document import Document

Schema = dict[str, Any]
_WITH_A_VARIABLE = {"type": "string", "pattern": r"\$\{var\."}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> Schema:
    """For any one file of a fleet, so no section is required."""
    schema = Document.model_json_schema(schema_generator=_Generator)
    del schema["required"]
    for part in _parts(schema):
        if "patternProperties" in part:  # pydantic would let a name that does not match pass
            part["additionalProperties"] = False
    for part in [each for each in _parts(schema) if _is_one_value(each)]:
        described: Schema = {
            key: part.pop(key) for key in ("description", "default") if key in part
        }
        own = dict(part)
        part.clear()
        part.update(described, anyOf=[own, _WITH_A_VARIABLE])
    schema["patternProperties"] = {"^x-": {"description": "Ignored: a place for YAML anchors."}}
    return {"$schema": _Generator.schema_dialect, **schema, "title": "fleetspec"}


def _is_one_value(part: Schema) -> bool:
    """Whether the part allows only some text, so that it would refuse a variable."""
    return part.get("type") in ("integer", "number", "boolean") or any(
        isinstance(part.get(key), kind) for key, kind in (("pattern", str), ("enum", list))
    )


def _parts(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from _parts(child)


def markdown() -> str:
    schema = Document.model_json_schema(schema_generator=_Generator)
    sections = {**schema["$defs"], "Document": schema}
    order = ["Document"]
    lines = ["## Keys"]
    for name in order:  # grows as sections refer to others
        section = sections[name]
        lines += ["", f"### {name}", "", section["description"], ""]
        lines += ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        inherited = sections["Blueprint"]["properties"] if name == "Agent" else {}
        for key, field in section["properties"].items():
            if key not in inherited:
                lines.append(_row(key, field, key in section.get("required", ())))
            for referred in _references(field):
                if referred not in order:
                    order.append(referred)
    return "\n".join(lines) + "\n"


def _references(field: Schema) -> Iterator[str]:
    return (part["$ref"].rpartition("/")[2] for part in _parts(field) if "$ref" in part)


def _row(key: str, field: Schema, required: bool) -> str:
    default = field.get("default")
    if required:
        shown = "required"
    elif default in (None, "", [], {}):
        shown = ""
    else:
        shown = f"`{json.dumps(default)}`".replace('"', "")
    return f"| `{key}` | {_type(field)} | {shown} | {field['description']} |"


def _type(field: Schema) -> str:
    if "$ref" in field:
        name = next(_references(field))
        return f"[{name}](#{name.lower()})"
    if "anyOf" in field and "title" not in field:
        kinds = [_type(kind) for kind in field["anyOf"] if kind.get("type") != "null"]
        if len(kinds) == 2 and kinds[1] == f"list of {kinds[0]}":
            return f"{kinds[0]} or a list"
        return " or ".join(kinds)
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "anyOf" in field:
        return str(field["title"])
    if field["type"] == "array":
        return f"list of {_type(field['items'])}"
    if field["type"] == "object":
        values = field.get("additionalProperties") or next(
            iter(field["patternProperties"].values())
        )
        return f"map of {_type(values)}"
    if field["type"] == "integer" and field.get("maximum", 10**15) < 10**15:
        return f"{field['minimum']} to {field['maximum']}"
    return str(field.get("title", "text"))
