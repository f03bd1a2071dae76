"""The pages. Only confirm() takes a POST, and only it gets a session that may write."""

import re
import uuid
from datetime import timedelta
from typing import Any, Optional

import psycopg
from flask import Blueprint, current_app, g, redirect, render_template, request, url_for
from werkzeug.wrappers import Response

from . import changes, messages, monitoring, problems, seek
from .database import Database, Row, Session
from .explain import Explained, explain

MAX_HEX_SHOWN = 4096

pages = Blueprint("pages", __name__)

TOPIC = "/topics/<name:topic>"
GROUP = TOPIC + "/groups/<name:group>"


def database() -> Database:
    found: Database = current_app.config["DATABASE"]
    return found


def plans() -> changes.Plans:
    found: changes.Plans = current_app.config["PLANS"]
    return found


def number_argument(name: str) -> Optional[int]:
    value = request.args.get(name, "").strip()
    if value and not re.fullmatch(r"[0-9]{1,17}", value):
        raise Explained(f"The {name} must be a whole number, and not negative", "Go back and correct it.")
    return int(value) if value else None


def page_argument(name: str = "page") -> int:
    return number_argument(name) or 1


def render(template: str, session: Session, **values: Any) -> str:
    return render_template(template, server=session.server, **values)


def group_sample(groups: list[Row]) -> Row:
    """The points that the charts of lag and age gain."""
    return {"lag": [(group["consumer_group"], group["lag"]) for group in groups],
            "age": [(group["consumer_group"], (group["oldest_unread_age"] or timedelta()).total_seconds())
                    for group in groups]}


def traffic_sample(counters: Row) -> Row:
    return {"sent": [("sent", counters["messages_sent"])], "pulled": [("pulled", counters["messages_pulled"])]}


@pages.get("/")
def overview() -> str:
    with database().session() as session:
        values: Row = {}
        found: list[problems.Problem] = []
        try:
            if status := monitoring.status(session):
                found += problems.of_store(status, session.server)
                values.update(status=status, jobs=monitoring.jobs(session))
            totals = monitoring.totals(session)
            found += problems.of_topics(session)
            values.update(totals=totals, sample={**traffic_sample(totals), "lag": [("lag", totals["lag"])]},
                          topics=monitoring.topics(session, request.args.get("name", ""),
                                                   request.args.get("order", ""), page_argument()))
        except (psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.DataCorrupted,
                psycopg.errors.QueryCanceled) as error:
            # When the topics cannot be read, the store's state matters most.
            explanation = explain(error)
            found.append(problems.Problem(True, explanation.title, explanation.remedy, explanation.detail))
        return render("overview.html", session, problems=found, **values)


@pages.get(TOPIC)
def topic(topic: str) -> str:
    with database().session() as session:
        row = monitoring.topic(session, topic)
        groups = monitoring.groups(session, topic, page_argument())
        return render("topic.html", session, topic=row, groups=groups, settings=monitoring.TOPIC_SETTINGS,
                      queues=monitoring.queues(session, topic, page_argument("queues")),
                      handlers=monitoring.handlers(session, topic, groups.rows),
                      problems=problems.of_topics(session, topic),
                      sample={**traffic_sample(row), **group_sample(groups.rows)})


@pages.get(TOPIC + "/messages")
def search(topic: str) -> str:
    wanted = messages.Search(before=number_argument("before"), **{
        name: request.args.get(name, "") for name in ("key", "tag", "text", "since", "until")})
    with database().session() as session:
        row = monitoring.topic(session, topic)
        found = messages.search(session, topic, wanted)
        # A trace visits all messages of the key, so it is left out for a key that has more than a page of them.
        is_whole_key = wanted.key and wanted == messages.Search(key=wanted.key) and not found.last
        return render("search.html", session, topic=row, wanted=wanted, found=found,
                      outside=messages.outside_queues(session, topic, wanted.key) if is_whole_key else [])


@pages.get(TOPIC + "/delayed")
def delayed(topic: str) -> str:
    with database().session() as session:
        return render("delayed.html", session, topic=monitoring.topic(session, topic),
                      listed=messages.delayed(session, topic, page_argument()))


@pages.get(TOPIC + "/messages/<uuid:id>")
def message(topic: str, id: uuid.UUID) -> str:
    with database().session() as session:
        row = monitoring.topic(session, topic)
        found = messages.message(session, topic, id, number_argument("at"), messages.MAX_BODY_SHOWN)
        shown = found["content"][:MAX_HEX_SHOWN] if found["is_binary"] else found["content"]
        trace = [step for step in messages.trace(session, topic, id)
                 if (step["queue"], step["queue_offset"]) == (found["queue"], found["queue_offset"])]
        return render("message.html", session, topic=row, message=found, shown=shown, trace=trace,
                      is_cut=found["is_cut"] or shown != found["content"],
                      obstacle=changes.obstacle(session, row))


@pages.get(TOPIC + "/messages/<uuid:id>/body")
def body(topic: str, id: uuid.UUID) -> Response:
    with database().session() as session:
        found = messages.message(session, topic, id, number_argument("at"), messages.MAX_BODY)
    name = f"{id}.{'bin' if found['is_binary'] else 'txt'}"
    return Response(found["content"], mimetype="application/octet-stream",
                    headers={"Content-Disposition": f"attachment; filename={name}"})


@pages.get(GROUP)
def group(topic: str, group: str) -> str:
    with database().session() as session:
        topic_row = monitoring.topic(session, topic)
        row = monitoring.group(session, topic, group)
        return render("group.html", session, topic=topic_row, group=row, sample=group_sample([row]),
                      settings=monitoring.GROUP_SETTINGS + (monitoring.HANDLER_SETTINGS if row["handler"] else []),
                      idle_members=monitoring.idle_members(session, topic, group),
                      bookmarks=monitoring.bookmarks(session, topic, group, page_argument()),
                      handlers=monitoring.handlers(session, topic, [row]),
                      problems=list(problems.of_groups(session, topic, group)),
                      obstacle=changes.obstacle(session, topic_row))


@pages.get(GROUP + "/<any(dead, retrying, leased):tab>")
def pending(topic: str, group: str, tab: str) -> str:
    with database().session() as session:
        topic_row = monitoring.topic(session, topic)
        return render("pending.html", session, topic=topic_row, group=monitoring.group(session, topic, group), tab=tab,
                      listed=messages.pending(session, topic, group, tab, page_argument()),
                      reasons=messages.reasons(session, topic, group, tab) if tab != "leased" else [],
                      sampled=messages.REASONS_SAMPLE, obstacle=changes.obstacle(session, topic_row))


@pages.get(GROUP + "/next")
def upcoming(topic: str, group: str) -> str:
    consumer = request.args.get("consumer") or None
    with database().session() as session:
        topic_row = monitoring.topic(session, topic)
        row = monitoring.group(session, topic, group)
        listed = (messages.upcoming(session, topic, group, consumer, page_argument())
                  if consumer or not row["broadcast"] else None)
        return render("next.html", session, topic=topic_row, group=row, listed=listed,
                      obstacle=changes.obstacle(session, topic_row))


def seek_target() -> seek.Target:
    to = request.args.get("to")
    return seek.Target(start=to if to in ("earliest", "latest") else None,
                       since=request.args.get("since") or None if to == "time" else None,
                       to_offset=number_argument("offset") if to == "offset" else None,
                       queue=number_argument("queue"), consumer=request.args.get("consumer") or None)


@pages.get(GROUP + "/<any(pause, resume, seek, retry, 'give-up', redrive, discard):change>")
@pages.get(GROUP + "/<any(retry, 'give-up', redrive, discard):change>/<uuid:id>")
def ask(topic: str, group: str, change: str, id: Optional[uuid.UUID] = None) -> str:
    with database().session() as session:
        topic_row = monitoring.topic(session, topic)
        if obstacle := changes.obstacle(session, topic_row):
            raise obstacle
        row = monitoring.group(session, topic, group)
        if change == "seek":
            plan = seek.plan_seek(session, row, seek_target())
        elif change in changes.ACTIONS:
            plan = changes.plan_action(session, row, change, id)
        else:
            plan = changes.plan_pause(row, change == "pause")
        return render("confirm.html", session, topic=topic_row, group=row, plan=plan, name=plans().add(plan))


@pages.post("/confirm/<name>")
def confirm(name: str) -> Response:
    plan = plans().take(name)
    with database().session(writes=True) as session:
        outcome = plan.run(session)
        g.is_committing = True
    plans().record(name, " ".join([outcome, *session.warnings]))
    return redirect(url_for(".pending" if plan.tab else ".group", topic=plan.group["topic"],
                            group=plan.group["consumer_group"], tab=plan.tab, done=name), 303)
