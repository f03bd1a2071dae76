import itertools

import pytest

pytest.register_assert_rewrite("handling")

from handling import MANY, ONE, Handled  # noqa: E402

role_numbers = itertools.count()


@pytest.fixture
def group(db):
    """The group g on a topic of one queue, with no handler yet and no delay before a retry."""
    return Handled(db).create(retry_delays="{0}", max_attempts=2)


@pytest.fixture
def role(db):
    """role(options) makes a role that may create objects in public."""
    def create(options="LOGIN"):
        name = f"handling_{next(role_numbers)}"
        db.execute(f"CREATE ROLE {name} {options}; GRANT CREATE ON SCHEMA public, mq TO {name}")
        return name
    return create


@pytest.fixture(params=[ONE, MANY], ids=["one", "array"])
def shape(request):
    return request.param
