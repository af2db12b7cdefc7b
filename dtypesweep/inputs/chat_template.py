"""Writes a chat as text, by a model's template. That is a stranger's code, so it is sandboxed."""

import functools
import json
from datetime import date
from typing import NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError
from dtypesweep.files import Json
from dtypesweep.inputs.records import Chat

# Some templates state the day. A fixed one keeps a text's tokens the same from run to run.
_TODAY = date(2025, 1, 1)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for trainers, and writes them as they are."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compiled(template: str) -> jinja2.Template:
    """The settings and the names are those that transformers gives a template."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": _refuse, "strftime_now": _TODAY.strftime}
    return sandbox.from_string(template, helpers)


def render_chat(chat: Chat, tokenizer: Tokenizer) -> str:
    templates = tokenizer.chat_templates
    name = "tool_use" if chat.tools and "tool_use" in templates else "default"
    if name not in templates:
        raise InputError(
            f"{chat.place} is a chat, and {tokenizer.path} has no default chat template: "
            "put a chat_template.jinja beside it, or give records with a `text` field"
        )
    variables: Json = {"messages": chat.messages, "tools": chat.tools, "documents": None}
    variables["add_generation_prompt"] = False
    try:
        return _compiled(templates[name]).render(tokenizer.named_tokens | variables)
    except Exception as error:  # a template can raise anything
        raise InputError(f"{chat.place}: the chat template failed: {str(error)[:200]}") from error
