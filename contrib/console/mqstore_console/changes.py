"""Changes to a group. Each is first planned, by reading alone, and runs once the operator has confirmed the plan."""

import secrets
import threading
import time
import uuid
from dataclasses import dataclass, field
from typing import Callable, Optional

from .database import Row, Session
from .explain import STANDBY, STANDBY_REMEDY, Explained
from .formats import count
from .messages import PENDING

MAX_MESSAGES = 1_000_000
BATCH = 2_000
ID_BYTES = 16
MAX_PLANS = 16
PLAN_SECONDS = 600


@dataclass
class Plan:
    verb: str
    question: str
    effects: list[str]
    run: Callable[[Session], str]  # returns what it did
    group: Row
    tab: Optional[str] = None
    is_destructive: bool = False
    made_at: float = field(default_factory=time.monotonic)


class Plans:
    """The latest plans, and then what came of them, under names that cannot be guessed. A plan runs at most once."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.waiting: dict[str, Plan] = {}
        self.outcomes: dict[str, str] = {}

    def add(self, plan: Plan) -> str:
        name = secrets.token_hex(8)
        with self.lock:
            self.waiting = dict([*self.waiting.items(), (name, plan)][-MAX_PLANS:])
        return name

    def take(self, name: str) -> Plan:
        with self.lock:
            plan = self.waiting.pop(name, None)
        if not plan or time.monotonic() - plan.made_at > PLAN_SECONDS:
            raise Explained("This confirmation has been used, or is too old",
                            "Go back to the group, and see how it stands now.", status=409)
        return plan

    def record(self, name: str, outcome: str) -> None:
        with self.lock:
            self.outcomes = dict([*self.outcomes.items(), (name, outcome)][-MAX_PLANS:])


def obstacle(session: Session, topic: Row) -> Optional[Explained]:
    """Why the topic's groups cannot be changed, to say so before the server has to."""
    if session.server["standby"]:
        return Explained(STANDBY, STANDBY_REMEDY, status=409)
    if not topic["is_owner"]:
        return Explained(f"Only the topic's owner, {topic['owner']}, can change its groups",
                         "Start the console as that role, or as a member of it.", status=403)
    return None


@dataclass
class Action:
    verb: str
    call: str  # with a place for the arguments that name the message
    state: str
    noun: str
    past: str
    effect: str


ACTIONS = {
    "retry": Action("Retry", "mq_retry({})", "retrying", "retrying message", "Ended the wait of",
                    "Each is due at once. No failure is counted."),
    "give-up": Action("Give up", "mq_retry({}, dead => true)", "retrying", "retrying message", "Gave up",
                      "Each becomes a dead letter, which you can redrive or discard. What waited behind it goes on."),
    "redrive": Action("Redrive", "mq_redrive({})", "dead", "dead letter", "Redrove",
                      "The group gets each again, from attempt 1. Other groups are not affected."),
    "discard": Action("Discard", "mq_discard({})", "dead", "dead letter", "Discarded",
                      "The group will never handle a discarded message. Other groups are not affected."),
}


def plan_action(session: Session, group: Row, name: str, id: Optional[uuid.UUID]) -> Plan:
    """For one message, or for all. The plan keeps their ids, so it touches none that fails after it was shown."""
    action = ACTIONS[name]
    names = {"topic": group["topic"], "group": group["consumer_group"]}
    ids = session.row(f"""
        SELECT coalesce(string_agg(uuid_send(id), ''), '') AS ids
        FROM (SELECT id FROM {PENDING[action.state]} WHERE %(id)s::uuid IS NULL OR id = %(id)s LIMIT %(limit)s) chosen
        """, id=id, limit=1 if id else MAX_MESSAGES, **names)["ids"]
    total = len(ids) // ID_BYTES
    if not total:
        raise Explained(f"There is no {'such ' if id else ''}{action.noun} to {action.verb.lower()}",
                        "It may have been dealt with meanwhile.", status=409)

    def run(session: Session) -> str:
        call = action.call.format(f"%(topic)s, %(group)s, encode(substr(%(ids)s, n, {ID_BYTES}), 'hex')::uuid")
        done = 0
        for start in range(0, len(ids), BATCH * ID_BYTES):
            done += session.row(f"SELECT count(*) FROM generate_series(1, length(%(ids)s), {ID_BYTES}) n WHERE {call}",
                                ids=ids[start:start + BATCH * ID_BYTES], **names)["count"]
        rest = f" {total - done:,} had moved on meanwhile." if done < total else ""
        return f"{action.past} {count(done, action.noun)}.{rest}"

    effects = [action.effect]
    effects += [f"The message is {id}."] if id else []
    effects += ["That is the most at one time. Repeat it for the rest."] if total == MAX_MESSAGES else []
    return Plan(action.verb, f"{action.verb} {count(total, action.noun)}?", effects, run, group,
                action.state, is_destructive=name == "discard")


def plan_pause(group: Row, paused: bool) -> Plan:
    def run(session: Session) -> str:
        session.rows("SELECT mq_alter_group(%(topic)s, %(group)s, 'paused', %(paused)s)",
                     topic=group["topic"], group=group["consumer_group"], paused=paused)
        return "Paused the group." if paused else "Resumed the group."

    waiting = f"{count(group['lag'], 'unread message')} and {count(group['retrying'], 'retrying message')}"
    if paused:
        return Plan("Pause", "Pause this group?",
                    [f"{waiting} will wait, and so will all that is sent from now on.",
                     f"Work on {count(group['leased'], 'leased message')} can finish."], run, group)
    return Plan("Resume", "Resume this group?", [f"{waiting} will be delivered."], run, group)
