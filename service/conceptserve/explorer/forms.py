"""Form validation, with error messages that the page shows beside the field."""

from pydantic import BaseModel, ValidationError

from conceptserve.core.errors import RequestError

# By the type of pydantic's error. The braces are filled from its context.
_ERROR_MESSAGES = {
    "missing": "fill this in",
    "too_short": "fill this in",
    "string_too_short": "fill this in",
    "too_long": "give at most {max_length}",
    "string_too_long": "use at most {max_length} characters",
    "int_parsing": "use whole numbers only",
    "int_from_float": "use whole numbers only",
    "float_parsing": "give a number",
    "greater_than": "give more than {gt:,.10g}",
    "greater_than_equal": "give {ge:,.10g} or more",
    "less_than": "give less than {lt:,.10g}",
    "less_than_equal": "give {le:,.10g} or less",
    "literal_error": "choose {expected}",
    "value_error": "{error}",
    "json_invalid": "The request is not JSON",
}


def parse_form[ModelT: BaseModel](model: type[ModelT], body: bytes, strict: bool = False) -> ModelT:
    """Build `model` from the JSON `body`, or raise RequestError for the first invalid field.

    The message starts with the field's key, as in `discovery.scales: give 2 or more.` The page
    replaces the key with the field's label.
    """
    try:
        return model.model_validate_json(body, strict=strict or None)
    except ValidationError as error:
        details = error.errors()[0]
    key = ".".join(part for part in details["loc"] if isinstance(part, str))[:200]
    template = _ERROR_MESSAGES.get(details["type"], "this value cannot be used")
    message = template.format(**details.get("ctx", {}))
    raise RequestError(f"{key}: {message}." if key else f"{message}.")
