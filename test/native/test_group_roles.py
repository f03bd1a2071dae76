"""A group's role is that role under any name, and a group is its topic's owner's to change."""

import pytest

from harness import raises


@pytest.fixture
def roles(db, dbname, connect):
    """The names of the topic's owner and of the group's role. Everybody has the privileges to pull."""
    owner, member = f"{dbname}_owner", f"{dbname}_member"
    db.execute(f"""CREATE ROLE {owner} LOGIN; CREATE ROLE {member} LOGIN;
                   SELECT mq_create_topic('t'), mq_subscribe('t', 'g', role => '{member}');
                   ALTER TABLE mq.t OWNER TO {owner}; GRANT SELECT, UPDATE ON mq.t TO PUBLIC""")
    return owner, member


def may_pull(db, role):
    with db.transaction(force_rollback=True):
        db.execute(f"SET LOCAL ROLE {role}")
        try:
            return db.rows("SELECT mq_pull('t', 'g')") == []
        except Exception as error:
            assert error.sqlstate == "42501"
            return False


def dump(cluster, dbname, *options):
    return cluster.run("pg_dump", "--clean", "--if-exists", *options, dbname=dbname).stdout


@pytest.mark.parametrize("options", [[], ["--inserts"]])
def test_it_follows_a_rename_also_into_a_dump(db, dbname, shared_cluster, roles, options):
    owner, member = roles
    db.execute(f"ALTER ROLE {member} RENAME TO {member}_2; CREATE ROLE {member}")
    for _ in range(2):
        assert [may_pull(db, role) for role in (f"{member}_2", member, owner)] == [True, False, False]
        assert db.value("SELECT role FROM mq_groups") == f"{member}_2"
        shared_cluster.psql(dump(shared_cluster, dbname, *options), dbname=dbname)


@pytest.mark.parametrize("restored", [False, True])
def test_without_its_role_a_group_is_open_to_the_owner_alone(db, dbname, shared_cluster, roles, restored):
    owner, member = roles
    script = dump(shared_cluster, dbname)
    db.execute(f"DROP ROLE {member}")
    if restored:
        assert "does not exist" in shared_cluster.run("psql", "-X", dbname=dbname, input=script).stderr
    db.execute(f"CREATE ROLE {member}; UPDATE mq_group_settings SET max_attempts = 3")
    for _ in range(2):
        assert [may_pull(db, role) for role in (member, owner)] == [False, True]
        assert db.value("SELECT role FROM mq_groups").startswith("unknown")
        shared_cluster.psql(dump(shared_cluster, dbname), dbname=dbname)
    db.execute(f"SELECT mq_subscribe('t', 'g', role => '{member}')")
    assert [may_pull(db, role) for role in (member, owner)] == [True, False]


def test_a_direct_write_names_the_role(db, roles):
    owner, member = roles
    db.execute(f"UPDATE mq_group_settings SET role = '{owner}'")
    assert [may_pull(db, role) for role in (member, owner)] == [False, True]
    db.execute("UPDATE mq_group_settings SET role = NULL")
    assert may_pull(db, member) and db.value("SELECT role FROM mq_groups") is None


@pytest.mark.parametrize("statement", [
    "DELETE FROM mq_group_settings", "TRUNCATE mq_group_settings", "UPDATE mq_group_settings SET role = NULL",
    "UPDATE mq_group_settings SET topic = 'pg_class'", "UPDATE mq_group_settings SET consumer_group = 'h'",
    "INSERT INTO mq_group_settings VALUES ('mq.t', 'h', 1, '{}', 'true', false, false, false, 1, '{0}', true)"])
def test_a_privilege_on_the_table_of_groups_is_not_enough(db, connect, roles, statement):
    owner, member = roles
    db.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {owner}, {member}")
    before = db.rows("TABLE mq_group_settings")
    with raises("42501", "must be owner"):
        connect(user=member).execute(statement)
    assert db.rows("TABLE mq_group_settings") == before
    if "pg_class" not in statement:
        connect(user=owner).execute(statement)
        assert db.rows("TABLE mq_group_settings") != before


def test_a_dump_keeps_all_three_values_of_ordered_by_key(db, dbname, shared_cluster):
    db.execute("""SELECT mq_create_topic('t');
                  SELECT mq_subscribe('t', 'g' || n), mq_alter_group('t', 'g' || n, 'ordered_by_key', value)
                  FROM unnest('{true,false,NULL}'::boolean[]) WITH ORDINALITY v (value, n)""")
    shared_cluster.psql(dump(shared_cluster, dbname), dbname=dbname)
    assert db.column("SELECT ordered_by_key FROM mq_groups ORDER BY consumer_group") == [True, False, None]
