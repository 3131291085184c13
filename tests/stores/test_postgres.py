"""What a PostgreSQL capture carries, and what it refuses."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetspec.scheduler.stores import naming
from tests.stores.harness import Blocking, fresh, moved, paths, prints, refused, store

EVERYTHING = Path(__file__).with_name("everything.sql").read_text()


def pair(postgres, **keys):
    memory = store("postgres", postgres.url, **keys)
    return [memory, store("pgvector", postgres.url, "vector_index", instance=memory.instance)]


def pg_dump(postgres, memory):
    schema = naming.place(memory)
    command = [postgres.programs / "pg_dump", "--no-owner", "-n", schema, postgres.superuser_url]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    noise = ("--", "\\restrict", "\\unrestrict", "COMMENT ON SCHEMA")
    lines = text.replace(schema, "SCHEMA").splitlines()
    # After being read back, this one check prints its casts in another place.
    return [x for x in lines if x and not x.startswith(noise) and "'old'::character" not in x]


def test_pg_dump_sees_no_difference_after_a_restore_or_in_a_fork(client, postgres):
    memory = store("postgres", postgres.url)
    postgres.sql(EVERYTHING, client.url(memory))
    original = pg_dump(postgres, memory)
    captures = client.capture([memory])
    assert captures["memory"].version.endswith(": 8 tables, 13 rows")

    postgres.sql("DROP TABLE facts CASCADE; CREATE TABLE later ()", client.url(memory))
    (fork,) = moved([memory])
    for target in (memory, fork):
        client.restore([target], captures)
        assert pg_dump(postgres, target) == original
    client.restore([memory], client.capture([fork]))

    client.erase([memory])
    insert = "INSERT INTO facts (body) VALUES ('new') RETURNING id, ticket; TABLE a_total"
    assert postgres.sql(insert, client.url(fork)).split() == ["102|20", "2"]


def test_the_fingerprint_ignores_order_and_layout_but_not_contents(client, postgres):
    memory = store("postgres", postgres.url)
    url = client.url(memory)

    def after(statements):
        postgres.sql(statements, url)
        return client.fingerprints([memory])["memory"]

    first = after("CREATE TABLE t (n int); INSERT INTO t VALUES (1), (2)")
    assert after("DELETE FROM t; INSERT INTO t VALUES (2), (1); VACUUM FULL t") == first
    changes = [
        "INSERT INTO t VALUES (1), (1)",
        "ALTER TABLE t RENAME n TO m",
        "CREATE INDEX ON t (m)",
    ]
    assert len({first, *map(after, changes)}) == 4


def test_memory_and_vectors_are_one_snapshot_and_may_refer_to_each_other(client, postgres):
    stores = memory, index = pair(postgres)
    urls = {name: access.url for name, access in client.grant(stores, "first").items()}
    postgres.sql(
        "CREATE TABLE facts (id int PRIMARY KEY); INSERT INTO facts VALUES (1)", urls["memory"]
    )
    postgres.sql(
        f"CREATE TABLE items (id int REFERENCES {naming.place(memory)}.facts, v vector(3));"
        "CREATE INDEX ON items USING hnsw (v vector_cosine_ops) WITH (m = 8);"
        "INSERT INTO items VALUES (1, '[0.1,2,3]')",
        urls["vector_index"],
    )
    before = client.fingerprints(stores)
    later = f"INSERT INTO facts VALUES (2); INSERT INTO {naming.place(index)}.items VALUES (2)"
    captures = client.capture(stores, after_fix=lambda: postgres.sql(later, urls["memory"]))
    assert prints(captures) == before != client.fingerprints(stores)

    fork = moved(stores)
    client.restore(fork, captures)
    url = client.url(*reversed(fork))
    assert postgres.sql("SELECT v FROM items ORDER BY v <=> '[1,1,1]'", url) == "[0.1,2,3]"
    with pytest.raises(AssertionError, match="foreign key"):
        postgres.sql("INSERT INTO items VALUES (2)", url)  # only the parent has this fact


def test_two_layers_may_name_one_schema(client, postgres):
    memory = store("postgres", postgres.url, place="{tenant}_{instance}")
    index = store("pgvector", postgres.url, "index", instance=memory.instance, place=memory.place)
    postgres.sql("CREATE TABLE t AS SELECT 1 AS n", client.url(memory, index))
    captures = client.capture([memory, index])
    Path(captures["memory"].path).rename(client.directory / "sealed")
    assert Path(captures["index"].path).read_bytes() == (client.directory / "sealed").read_bytes()
    client.restore(moved([memory, index]), dict.fromkeys(captures, captures["index"]))


def test_real_dimensions_and_metrics_are_compared_with_the_pin(client, postgres):
    index = store("pgvector", postgres.url)
    postgres.sql(
        "CREATE TABLE a (v vector(3)); CREATE INDEX ON a USING hnsw (v vector_l2_ops);"
        "CREATE TABLE b (v vector); INSERT INTO b VALUES ('[1,2]'), (NULL);"
        "CREATE INDEX ON b USING hnsw ((v::halfvec(2)) halfvec_cosine_ops);"
        "CREATE TABLE c (v halfvec(3))",
        client.url(index),
    )
    assert naming.misfits(client.vectors(index), 3, "cosine") == [
        "a.v is indexed by l2, not cosine",
        "b.v has 2 dimensions, not 3",
    ]


def test_what_cannot_be_carried_is_refused_by_name(client, postgres):
    memory = store("postgres", postgres.url)
    url, schema = client.url(memory), naming.place(memory)
    postgres.sql("CREATE TABLE t (n int)", url)
    clean = client.capture([memory])
    cases = {
        "CREATE POLICY mine ON t USING (true); ALTER TABLE t ENABLE ROW LEVEL SECURITY;"
        "CREATE RULE quiet AS ON DELETE TO t DO NOTHING; CREATE TABLE child () INHERITS (t);"
        "CREATE AGGREGATE total (int) (sfunc = int4pl, stype = int);"
        "CREATE TYPE r AS RANGE (subtype = int);"
        f"GRANT USAGE ON SCHEMA {schema} TO PUBLIC": (
            *("policy mine", "row security on table t", "rule quiet", "inheriting table child"),
            *("total(integer)", f"type {schema}.r", "grant on schema"),
        ),
        f"CREATE TYPE line AS ENUM (); ALTER TABLE t ADD l {schema}.line": ("table t", "type line"),
        "CREATE VIEW v AS SELECT 1 AS n;"
        "CREATE FUNCTION f() RETURNS SETOF v LANGUAGE sql AS 'SELECT 1';"
        "CREATE OR REPLACE VIEW v AS SELECT n FROM f()": ("function f() and view v",),
        "SELECT lo_create(0)": ("large object",),
    }
    for statements, words in cases.items():
        postgres.sql(statements, client.url(memory))
        with refused("failed", "memory: a capture cannot carry", *words):
            client.capture([memory])
        client.restore([memory], clean)  # which removes it


def test_a_restore_does_not_drop_what_others_built_on_the_schema(client, postgres):
    memory = store("postgres", postgres.url)
    postgres.sql("CREATE TABLE t AS SELECT 1 AS n", client.url(memory))
    captures = client.capture([memory])
    view = f"public.report_{fresh()}"
    postgres.sql(f"CREATE VIEW {view} AS TABLE {naming.place(memory)}.t")
    with refused("failed", "would drop", view):
        client.restore([memory], captures)
    assert postgres.sql(f"TABLE {view}") == "1"


@settings(max_examples=4)
@given(name=st.text(st.sampled_from("\"'\\ ;.,%$-é*A"), min_size=1, max_size=12))
def test_any_schema_name_stays_a_name(run, shared_client, postgres, tmp_path_factory, name):
    client = Blocking(run, shared_client, tmp_path_factory.mktemp("names"))
    memory = store("postgres", postgres.url, place="\"'\\ ,{instance}" + name)
    postgres.sql(
        "CREATE TABLE t (id serial PRIMARY KEY); CREATE INDEX ON t (id);"
        "INSERT INTO t DEFAULT VALUES;"
        "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';"
        "CREATE TRIGGER g BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION f()",
        client.url(memory),
    )
    (fork,) = moved([memory])
    client.restore([fork], client.capture([memory]))
    insert = "INSERT INTO t DEFAULT VALUES RETURNING id, current_schema"
    assert postgres.sql(insert, client.url(fork)) == f"2|{naming.place(fork)}"


def test_a_diff_shows_rows_and_definitions_within_its_limit(client, postgres):
    memory = store("postgres", postgres.url)
    url = client.url(memory)
    postgres.sql(
        "CREATE TABLE facts (id int PRIMARY KEY, body text); CREATE TABLE old ();"
        "INSERT INTO facts VALUES (1, 'sky is blue'), (2, 'gone'), (3, 'same');"
        "CREATE TABLE tags (tag text); INSERT INTO tags VALUES ('a'), ('a')",
        url,
    )
    before = client.capture([memory])
    postgres.sql(
        "UPDATE facts SET body = E'sky is \\x1b[32mgreen' WHERE id = 1;"
        "DELETE FROM facts WHERE id = 2;"
        "INSERT INTO facts VALUES (4, NULL); INSERT INTO tags VALUES ('a'); DROP TABLE old",
        url,
    )
    after = client.capture([memory])
    assert client.lines(memory, before, before) == []
    assert client.lines(memory, before, after) == [
        "definitions: 0 added, 1 removed, 0 changed",
        "rows of facts: 1 added, 1 removed, 1 changed",
        "rows of tags: 1 added, 0 removed, 0 changed",
        "- table old: CREATE TABLE old ()",
        "+ row facts (id=4): body=NULL",
        "~ row facts (id=1): body=sky is blue -> sky is  [32mgreen",
        "- row facts (id=2): body=gone",
        "+ row tags: tag=a",
    ]
    postgres.sql(
        "INSERT INTO facts SELECT n, repeat('x', 999) FROM generate_series(10, 5009) n", url
    )
    lines = client.lines(memory, before, client.capture([memory]), limit=6)
    assert "+ row tags: tag=a" in lines
    assert lines[-1] == "and 4999 more"
    assert max(map(len, lines)) < 200


def test_a_damaged_capture_changes_nothing(client, postgres):
    memory = store("postgres", postgres.url)
    url = client.url(memory)
    postgres.sql("CREATE TABLE t AS SELECT 'marker' AS word", url)
    captures = client.capture([memory])
    postgres.sql("UPDATE t SET word = 'live'", url)
    path = paths(captures)["memory"]
    whole = path.read_bytes()
    for content in (b"", whole[:6], whole[:-20], whole.replace(b"marker", b"market")):
        path.write_bytes(content)
        with refused("damaged", "memory: ", "capture"):
            client.switch([memory], paths(captures), fresh())
    assert postgres.sql("TABLE t", url) == "live"
