"""Says in plain words why something cannot be shown or done."""

from dataclasses import dataclass
from typing import Union

import psycopg


@dataclass
class Explained(Exception):
    title: str
    remedy: str = ""
    detail: str = ""
    status: int = 400


STANDBY = "This server is a standby, or the session is read-only"
STANDBY_REMEDY = "You can look at everything here. To change something, start the console on the primary."
LOST = ("No connection to the database",
        "The server is down, restarting or out of reach. The console connects again with every page.", 503)

# By SQLSTATE, or by its class: a title, a remedy for when the server gives no hint, and the HTTP status.
KNOWN = {
    "08": LOST,
    "22": ("That value was not understood", "Go back and correct it.", 400),
    "25006": (STANDBY, STANDBY_REMEDY, 409),
    "40": ("Another transaction got in the way", "Nothing was changed. Try again.", 409),
    "42501": ("Your role lacks a privilege",
              "Reading a topic needs SELECT on its table, and changing a group needs the topic's owner.", 403),
    "42622": ("That name is too long", "A name has at most 63 bytes.", 400),
    "42704": ("There is no such topic or group", "It may have been dropped or renamed.", 404),
    "42P01": ("There is no such topic", "It may have been dropped or renamed.", 404),
    "53100": ("The store is full", "The overview says what holds the space.", 503),
    "55000": ("The store is not available", "Tables still work. The server's log has the details.", 503),
    "55P03": ("Another transaction holds a lock",
              "Nothing was changed. The group's page shows who has not committed; try again when they are done.",
              503),
    "57014": ("The query took too long",
              "Nothing was changed. See on the overview whether the store is open. Otherwise narrow the search, "
              "or start the console with a larger --timeout.", 504),
    "57": LOST,
    "XX001": ("A file of the store is damaged", "SELECT * FROM mq_verify() lists the damage.", 500),
}


def explain(error: Union[psycopg.Error, Explained]) -> Explained:
    if isinstance(error, Explained):
        return error
    state = error.sqlstate
    if not state:
        # The driver's own errors have none.
        state = "08" if isinstance(error, psycopg.OperationalError) else "22"
    title, remedy, status = KNOWN.get(state) or KNOWN.get(state[:2]) or ("The database reported an error", "", 500)
    said = filter(None, [error.diag.message_primary or str(error).strip(), error.diag.message_detail])
    return Explained(title, error.diag.message_hint or remedy, "\n".join(said), status)
