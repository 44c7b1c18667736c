"""Chat templates, rendered as transformers renders them."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from os.path import isfile
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from serve_app import hub
from serve_app.config import StartupError
from serve_app.executor.errors import InvalidRequestError
from serve_app.executor.limits import MAX_TEMPLATE_S
from serve_app.text.tokenizer import Tokenizer

_CHECK_TIME = "beamline_check_time"
_PROBE = "beamline probe"


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": _strftime_now}
        try:
            tree = environment.parse(source)
            self.knows_tools = "tools" in jinja2.meta.find_undeclared_variables(tree)
            self._template = environment.from_string(_timed(tree), {**helpers, **named_tokens})
        except jinja2.TemplateSyntaxError as error:
            message = f"The chat template has an error on line {error.lineno}: {error.message}"
            raise StartupError(message) from None
        self.source = source
        self._needs_parts = not self._shows(_PROBE) and self._shows(_as_parts(_PROBE))

    def render(self, variables: Mapping[str, Any]) -> str:
        if self._needs_parts:  # as some vision models' do: they would drop a plain text
            messages = [m | {"content": _as_parts(m["content"])} for m in variables["messages"]]
            variables = {**variables, "messages": messages}
        return self._render(variables)

    def _shows(self, content: object) -> bool:
        try:
            return _PROBE in self._render({"messages": [{"role": "user", "content": content}]})
        except InvalidRequestError:
            return False

    def _render(self, variables: Mapping[str, Any]) -> str:
        deadline = time.thread_time() + MAX_TEMPLATE_S

        def check_time() -> None:
            if time.thread_time() > deadline:
                _raise(f"it did not end within {MAX_TEMPLATE_S:g} s")

        context = self._template.new_context({**variables, _CHECK_TIME: check_time})
        try:
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # a template is a program, and may fail in any way
            message = f"The chat template failed on these messages: {str(error)[:500]}"
            raise InvalidRequestError(message, "messages") from None
        finally:
            # Macros and their context refer to each other, and would keep the whole conversation
            # until the garbage collector next runs.
            context.vars.clear()
            context.parent = {}


def load_templates(override: str | None, tokenizer: Tokenizer) -> dict[str, ChatTemplate]:
    """By name: "default", and "tool_use" if the model has a template of its own for tools."""
    sources = _own_sources(tokenizer) if override is None else {"default": _read_override(override)}
    return {
        name: ChatTemplate(source, tokenizer.named_tokens)
        for name, source in sources.items()
        if name in ("default", "tool_use")
    }


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _own_sources(tokenizer: Tokenizer) -> dict[str, str]:
    if (file := tokenizer.folder / "chat_template.jinja").exists():
        more = (tokenizer.folder / "additional_chat_templates").glob("*.jinja")
        return {"default": _read(file)} | {other.stem: _read(other) for other in more}
    settings = hub.read_json(tokenizer.folder / "chat_template.json") | tokenizer.settings
    given = settings.get("chat_template") or []
    if isinstance(given, str):
        return {"default": given}
    return {entry["name"]: entry["template"] for entry in given}


def _read_override(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    if not isfile(file := Path(given).expanduser()):
        raise StartupError(f"chat_template {given!r} is neither a file nor a Jinja template")
    return _read(file)


def _read(file: Path) -> str:
    try:
        source = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"The chat template {file} cannot be read as UTF-8: {error}") from None
    if not source.strip():
        raise StartupError(f"The chat template {file} is empty")
    return source


def _timed(tree: nodes.Template) -> nodes.Template:
    """A thread cannot be stopped from outside, so whatever can repeat looks at the clock itself."""
    repeating: list[nodes.For | nodes.Macro] = list(tree.find_all((nodes.For, nodes.Macro)))
    for node in repeating:
        call = nodes.Call(nodes.Name(_CHECK_TIME, "load"), [], [], None, None)
        node.body.insert(0, nodes.ExprStmt(call).set_lineno(node.lineno))
    return tree


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it does nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
