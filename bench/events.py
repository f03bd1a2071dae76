"""JSON events as a shop would send them, with random ids and varied values: orders of about 1 KiB, and clicks."""

import json
import random
import uuid
from datetime import datetime, timedelta, timezone
from typing import Any

START = datetime(2030, 1, 1, tzinfo=timezone.utc)
KINDS = {"placed": 5, "paid": 5, "packed": 4, "shipped": 4, "delivered": 4, "returned": 1, "cancelled": 1}
COUNTRIES = {"DE": "EUR", "FR": "EUR", "ES": "EUR", "GB": "GBP", "US": "USD", "CA": "CAD", "SE": "SEK", "JP": "JPY"}
SYLLABLES = "an bel cor da el fin gar hol is jo ka lin mar no or pet ri sa tor ul ve wil ya zen".split()
QUALITIES = "black white navy olive organic compact wireless recycled classic padded folding steel linen oak".split()
GOODS = "jacket kettle lamp backpack headphones notebook blanket charger skillet sandals chair bottle tent mug".split()
AGENTS = ["shop-ios/{}.{}.{}", "shop-android/{}.{}.{}", "Mozilla/5.0 (X11; Linux x86_64) Firefox/1{}{}.{}",
          "Mozilla/5.0 (Windows NT 10.0; Win64; x64) Chrome/1{}{}.{}"]


def some_id(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def some_name(rng: random.Random) -> str:
    return "".join(rng.choices(SYLLABLES, k=rng.randint(2, 3))).title()


def customer(rng: random.Random) -> dict[str, Any]:
    first, last = some_name(rng), some_name(rng)
    return {"id": rng.randrange(10_000_000), "name": f"{first} {last}",
            "email": f"{first}.{last}@example.{rng.choice(['com', 'org', 'net'])}".lower(),
            "tier": rng.choice(["standard", "standard", "plus", "business"])}


def shipping(rng: random.Random, country: str) -> dict[str, Any]:
    return {"method": rng.choice(["standard", "express", "pickup"]),
            "street": f"{rng.randint(1, 240)} {some_name(rng)} {rng.choice(['Street', 'Road', 'Lane'])}",
            "city": some_name(rng), "postal_code": f"{rng.randrange(100_000):05}", "country": country}


def item(rng: random.Random) -> dict[str, Any]:
    return {"sku": f"SKU-{rng.randrange(50_000):05}", "title": f"{rng.choice(QUALITIES)} {rng.choice(GOODS)}",
            "quantity": rng.choice([1, 1, 1, 2, 3]), "unit_price_cents": rng.randint(2, 300) * 100 - 1,
            "tax_rate": rng.choice([0, 0.07, 0.19, 0.2])}


def event(number: int, seed: int = 0) -> str:
    """The same for the same arguments."""
    rng = random.Random(f"{seed}/{number}")
    country = rng.choice(list(COUNTRIES))
    items = [item(rng) for _ in range(rng.randint(1, 5))]
    return json.dumps({
        "event_id": some_id(rng),
        "type": f"order.{rng.choices(list(KINDS), list(KINDS.values()))[0]}",
        "schema_version": 3,
        "occurred_at": (START + timedelta(seconds=number / 20 + rng.random())).isoformat(timespec="milliseconds"),
        "order": {"id": some_id(rng), "currency": COUNTRIES[country], "items": items,
                  "total_cents": sum(each["quantity"] * each["unit_price_cents"] for each in items)},
        "customer": customer(rng),
        "shipping": shipping(rng, country),
        "payment": {"method": rng.choice(["card", "card", "wallet", "invoice"]), "last4": f"{rng.randrange(10_000):04}",
                    "captured": rng.random() < 0.8},
        "context": {"trace_id": f"{rng.getrandbits(128):032x}", "ip": f"198.51.100.{rng.randrange(256)}",
                    "user_agent": rng.choice(AGENTS).format(*(rng.randrange(10) for _ in range(3)))},
    }, separators=(",", ":"))


def click(number: int) -> str:
    """About 100 bytes."""
    rng = random.Random(f"click/{number}")
    return json.dumps({
        "type": rng.choice(["view", "view", "click", "add"]),
        "session": f"{rng.getrandbits(64):016x}",
        "page": f"/buy/{rng.choice(GOODS)}/{rng.randrange(50_000)}",
        "at": int(START.timestamp() * 1000) + number * 50 + rng.randrange(1000),
        "slot": rng.randrange(24),
    }, separators=(",", ":"))
