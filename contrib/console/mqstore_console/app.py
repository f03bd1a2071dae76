"""Puts the application together."""

import re
from typing import Any, Union
from urllib.parse import unquote, urlencode

import psycopg
from flask import Flask, g, render_template, request
from werkzeug.exceptions import HTTPException
from werkzeug.routing import BaseConverter
from werkzeug.wrappers import Response

from . import formats, guard, problems
from .changes import Plans
from .database import Database
from .explain import Explained, explain
from .pages import pages, plans


class NameConverter(BaseConverter):
    """A name as one part of a path. Percent-encoding would not do: servers decode a slash, and browsers drop "..". """

    def to_url(self, value: str) -> str:
        return re.sub(r"[^A-Za-z0-9_-]", lambda match: "".join(f"~{byte:02X}" for byte in match[0].encode()), value)

    def to_python(self, value: str) -> str:
        return unquote(value.replace("~", "%"))


def this_page(**changed: Any) -> str:
    """A link to the present page with other arguments. None leaves one out."""
    arguments: dict[str, Any] = {**request.args.to_dict(), "done": None, **changed}
    return "?" + urlencode({name: value for name, value in arguments.items() if value not in (None, "")})


def show_error(error: Union[psycopg.Error, Explained, HTTPException]) -> tuple[str, int]:
    if isinstance(error, HTTPException):
        explanation = Explained(error.name, error.description or "", status=error.code or 500)
    else:
        explanation = explain(error)
    if g.get("is_committing"):
        explanation.remedy = "This happened at the commit. See on the group's page whether the change was made."
    return render_template("error.html", error=explanation), explanation.status


def add_headers(response: Response) -> Response:
    response.headers.update(guard.HEADERS)
    return response


def create_app(database: Database, token: str) -> Flask:
    app = Flask(__name__)
    app.config.update(DATABASE=database, PLANS=Plans())
    app.url_map.converters["name"] = NameConverter
    app.register_blueprint(pages)
    for kind in (psycopg.Error, Explained, HTTPException):
        app.register_error_handler(kind, show_error)
    app.after_request(add_headers)

    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters.update(
        number=formats.number, counted=formats.count, size=formats.size, duration=formats.duration,
        moment=formats.moment, relative=formats.relative, setting=formats.setting, text=formats.text,
        hex_dump=formats.hex_dump, json_tokens=formats.json_tokens)
    app.jinja_env.globals.update(this_page=this_page, max_problems=problems.MAX_PROBLEMS,
                                 outcome=lambda: plans().outcomes.get(request.args.get("done", "")))
    setattr(app, "wsgi_app", guard.Guard(app.wsgi_app, token))
    return app
