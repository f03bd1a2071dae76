"""Lets in only the operator's own browser.

The token is the first part of every path. A cookie would not do: browsers send it to every port of a host, and so to
any other user's server on this machine. No other page can know the path, so it also stops forged forms.
"""

from __future__ import annotations

import hmac
import re
from typing import TYPE_CHECKING, Iterable, Optional

from werkzeug.wrappers import Response

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

# Any port, since an SSH tunnel may have another. A foreign name that resolves to loopback is refused.
LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
                               "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, application: WSGIApplication, token: str) -> None:
        self.application = application
        self.token = token

    def refusal(self, environ: WSGIEnvironment, token: str) -> Optional[str]:
        host = environ.get("HTTP_HOST", "")
        if not LOCAL_HOST.fullmatch(host):
            return "The console answers only as 127.0.0.1 or localhost."
        if environ.get("HTTP_ORIGIN", f"http://{host}") != f"http://{host}":
            return "The console takes no requests from other sites."
        if not hmac.compare_digest(token.encode(), self.token.encode()):
            return "Open the link that mqstore-console printed. It is a new one at every start."
        return None

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        token, _, path = environ.get("PATH_INFO", "")[1:].partition("/")
        if refusal := self.refusal(environ, token):
            return Response(refusal + "\n", 403, HEADERS, mimetype="text/plain")(environ, start_response)
        environ.update(SCRIPT_NAME=f"/{token}", PATH_INFO=f"/{path}")
        return self.application(environ, start_response)
