"""What a record of a JSON, CSV or Parquet file means: a text, a prompt with its completion, or a chat."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ipujax.data import DataError

Message = dict[str, object]
Fields = Mapping[str, object]

CHAT_FIELDS = ("messages", "conversations", "conversation")
INSTRUCTIONS = ("instruction", "output"), ("instruction", "response")  # Alpaca's, and Dolly's
# A record has one of these sets of fields.
FORMS = (("text",), *((name,) for name in CHAT_FIELDS), ("prompt", "completion"), *INSTRUCTIONS)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant", "observation": "tool"},
}


class Passage(NamedTuple):
    """A part of running text, which is no record."""

    text: str


class Completion(NamedTuple):
    """A record that is no chat. Its prompt, which may be empty, is not trained."""

    prompt: str
    text: str


class Chat(NamedTuple):
    """Messages as chat templates take them, and the places of those that are trained."""

    where: str
    messages: list[Message]
    trained: list[int]
    tools: list[dict[str, object]] | None = None


Example = Passage | Completion | Chat


def as_words(example: Example) -> str:
    """For a model that has no template."""
    if isinstance(example, Chat):
        return "\n".join(str(message["content"]) for message in example.messages)
    return " ".join(filter(None, example))


def key_of(name: str) -> str:
    return name.strip().casefold()


def example_in(record: object, where: str, text_column: str | None) -> Example:
    """`where` names the file and the line, for messages."""
    try:
        example = _example(record, where, text_column)
        json.dumps(example[1:] if isinstance(example, Chat) else example, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise DataError(f"{where}: {half!a} is half a character. Mend or delete the record.") from error
    except DataError as error:
        raise DataError(f"{where}: {error}") from None
    return example


def _example(record: object, where: str, text_column: str | None) -> Example:
    if isinstance(record, str) and text_column is None:
        return Completion("", record)
    if not isinstance(record, dict):
        raise DataError(f"the record is {_shown(record)}, which has no fields. Make each record a JSON object.")
    fields = _filled(record)
    form = _form_of(fields, record) if text_column is None else (_chosen(text_column, fields, record),)
    if form in INSTRUCTIONS:
        return _chat(where, _alpaca_messages(fields, answer=form[1]), fields)
    if form[0] in CHAT_FIELDS or all(_holds_messages(fields[name]) for name in form):
        *prompt, rest = (_list_in(fields, name) for name in form)
        return _chat(where, rest, fields, *prompt)
    *start, text = (_text_in(fields, name) for name in form)
    return Completion("".join(start), text)


def _holds_messages(value: object) -> bool:
    """A table's cell has them written out."""
    if isinstance(value, str):
        return bool(re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", value))
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _filled(record: dict[str, object]) -> Fields:
    """In a table whose records differ, each has nulls for the fields of the others."""
    fields = {key_of(name): value for name, value in record.items() if value is not None}
    return fields | {name: value for name, value in record.items() if value is not None and name == key_of(name)}


def _form_of(fields: Fields, record: Fields) -> tuple[str, ...]:
    forms = [form for form in FORMS if all(name in fields for name in form)]
    forms = [form for form in forms if any(fields[name] for name in form)] or forms[:1]
    if forms == [("text",), ("instruction", "output")] and str(fields["output"]) in str(fields["text"]):
        return forms[1]  # Alpaca's own files have each record once more, written out
    if len(forms) > 1:
        single = " or ".join(f"--text-column {form[0]}" for form in forms if len(form) == 1)
        raise DataError(
            f"the record has {' as well as '.join(' and '.join(form) for form in forms)}, so it is not clear what to "
            f"train on. {f'Choose with {single}, or k' if single else 'K'}eep only one in the file."
        )
    if not forms:
        advice = "Name the field to train on with --text-column, or rename two fields to prompt and completion."
        if "role" in fields:
            advice = 'It is a single message. Write each chat as {"messages": [...]}.'
        elif any(isinstance(value, list | dict) for value in fields.values()):
            advice += " If the records are inside a field, save them as a list by themselves."
        raise DataError(
            f"the record has {_listed(record)}. It needs text, messages, conversations, prompt and completion, or "
            f"instruction and output. {advice}"
        )
    return forms[0]


def _chosen(name: str, fields: Fields, record: Fields) -> str:
    if key_of(name) not in fields:
        raise DataError(f"--text-column is {name!r}, but the record has {_listed(record)}. Mend one of them.")
    return key_of(name)


def _listed(record: Fields) -> str:
    names = [f"{name[:40]!r}" + " (null)" * (value is None) for name, value in list(record.items())[:12]]
    return f"the fields {', '.join(names)}" if names else "no fields"


def _text_in(fields: Fields, name: str) -> str:
    if not isinstance(value := fields.get(name, ""), str):
        raise DataError(f"{name} is {_shown(value)}, and no text. Mend it, or name another field with --text-column.")
    return value


def _list_in(fields: Fields, name: str) -> list[object]:
    """A table's cell holds it as JSON."""
    value = fields.get(name) or []
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise DataError(f"{name} is {_shown(value)}, which is not JSON. Write it with json.dumps.") from error
    if not isinstance(value, list):
        raise DataError(f"{name} is {_shown(value)}, and no list. Mend or delete the record.")
    return value


def _alpaca_messages(fields: Fields, answer: str) -> list[object]:
    question = "\n\n".join(filter(None, (_text_in(fields, name) for name in ("instruction", "input", "context"))))
    messages: list[object] = []
    for pair in [*_list_in(fields, "history"), [question, _text_in(fields, answer)]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(f"history has {_shown(pair)}. Make it a list of pairs of a question and its answer.")
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _chat(where: str, given: list[object], fields: Fields, prompt: list[object] | None = None) -> Chat:
    """The assistant's turns in the `prompt` are not trained, nor are those with a weight of 0."""
    context, own = [_message(each) for each in prompt or ()], [_message(each) for each in given]
    messages = context + own
    if (system := _text_in(fields, "system")) and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    trained = [
        place
        for place, message in enumerate(own, len(messages) - len(own))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    tools = [tool for tool in _list_in(fields, "tools") if isinstance(tool, dict)]
    if len(tools) < len(_list_in(fields, "tools")):
        raise DataError(f"tools is {_shown(fields['tools'])}. Make it a list of JSON objects.")
    return Chat(where, messages, trained, tools or None)


def _message(given: object) -> Message:
    """ShareGPT has "from" and "value" for "role" and "content"."""
    fields = dict(_filled(given)) if isinstance(given, dict) else {}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = fields.pop("content", fields.pop("value", "" if fields.get("tool_calls") else None))
    if role is None or content is None:
        raise DataError(f"the message {_shown(given)} needs a role and content, or from and value. Mend or delete it.")
    if key_of(str(role)) not in _ROLES:
        raise DataError(f"a message has the role {_shown(role)}. Use system, user, assistant or tool.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_text_in(part, "text") for part in content)
    if not isinstance(content, str):
        raise DataError(f"a message's content is {_shown(content)}, and no text. Mend or delete the record.")
    if calls := _list_in({"tool_calls": fields.pop("tool_calls", None)}, "tool_calls"):
        fields["tool_calls"] = list(map(_with_arguments_read, calls))
    return fields | {"role": _ROLES[key_of(str(role))], "content": content}


def _with_arguments_read(call: object) -> object:
    """OpenAI's files have them as a string of JSON, which a template would quote once more."""
    with suppress(TypeError, KeyError, ValueError):
        if isinstance(call, dict):
            return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call


def _shown(value: object) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else text[:57] + "..."
