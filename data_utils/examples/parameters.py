"""A tool's parameters in xLAM's flat form, with Python's types -> JSON Schema, which chat templates read."""

import re
from typing import Any

_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}
_OPTIONAL = re.compile(r"\s*,\s*(?:optional|default).*|\Aoptional\[(.*)]\Z", re.IGNORECASE)


def as_json_schema(parameters: Any) -> Any:
    """`{name: {"type": "str"}}` as an object's schema. Anything else is returned as it is."""
    if not isinstance(parameters, dict):
        return parameters
    flat = {name: each for name, each in parameters.items() if each is not None}
    if not (flat and all(isinstance(each, dict) and isinstance(each.get("type"), str) for each in flat.values())):
        return parameters
    properties = {}
    required = []
    for name, each in flat.items():
        kind, is_optional = _OPTIONAL.subn(r"\1", each["type"])
        properties[name] = _typed(kind) | {key: item for key, item in each.items() if key != "type"}
        if isinstance(each.get("required"), bool):
            is_required = properties[name].pop("required")
        else:
            is_required = not is_optional and "default" not in each
        if is_required:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _typed(kind: str) -> dict[str, Any]:
    """A type that JSON has no name for keeps Python's."""
    outer, _, inner = kind.strip().removesuffix("]").partition("[")
    schema: dict[str, Any] = {"type": _JSON_TYPES.get(outer.lower(), kind)}
    if schema["type"] == "array" and inner.lower() in _JSON_TYPES:
        schema["items"] = {"type": _JSON_TYPES[inner.lower()]}
    return schema
