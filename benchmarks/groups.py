"""Checkpoints and restores of an agent that writes to RAM, PostgreSQL and pgvector without pause.

Run it with `make bench NAME=groups`. Its last line is JSON; docs/performance.md has the method.

The server takes 0.1 s over each row, so a write is nearly always in flight. The separate dumps are
not restored: their rows are counted against the facts in the restored RAM. Pauses are timed from
the quiesce hook until requests flow again, over three checkpoints of the idle agent.
"""

import argparse
import json
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks._host import spread
from fleetspec.contract import control
from tests.support import lab_host, lab_stores
from tests.support.lab import Lab
from tests.support.stores import Postgres
from tests.support.waiting import eventually

AGENT = "demo/writer"
DIMENSIONS = 64
TABLES = ("memory_{}.facts", "vectors_{}.vectors")


def declare(lab):
    with lab.edit() as fleet:
        group = lab_stores.declare(lab, fleet, dimensions=DIMENSIONS)
        fleet["consistency_groups"] = {"recall": group}
        fleet["suspend_policies"] = {"manual": {"idle_after": "1h", "wake_timeout": "60s"}}
        writer = {"image": "recaller", "suspend": "manual", "consistency_group": "recall"}
        writer["snapshots"] = "none"  # Only the checkpoints that it asks for are timed.
        fleet["tenants"]["demo"]["agents"]["writer"] = writer


def dumped_rows(postgres, table):
    """An independent snapshot of one store. Facts are only appended, so their count names it."""
    command = [postgres.programs / "pg_dump", "--data-only", "-t", table, postgres.superuser_url]
    dump = subprocess.run(command, check=True, capture_output=True).stdout
    return len(re.findall(rb"^\d+\t", dump, re.MULTILINE))


def cycle(agent, postgres, tables):
    """Whether the restore was coherent, and whether three separate snapshots would have been."""
    with ThreadPoolExecutor() as pool:
        dumps = [pool.submit(dumped_rows, postgres, table) for table in tables]
        saved = agent.checkpoint()
    # So that each restore has later rows to take away.
    count = f"SELECT count(*) FROM {tables[-1]}"
    at_least = int(postgres.sql(count))
    eventually(lambda: int(postgres.sql(count)) > at_least)
    agent.call(control.RESTORE, snapshot=saved.id)
    in_ram, layers = agent.ask("/restored"), agent.ask()
    assert in_ram <= at_least, "the restore did not go back"
    together = layers["ram"] == layers["memory"] == layers["vector_index"]
    return together, all(dump.result() == in_ram for dump in dumps), len(layers["ram"])


def pauses(agent, postgres, tables, rows, runs):
    numbers = f"FROM generate_series(1, {rows}) n"
    vector = f"ARRAY(SELECT sin(n * d) FROM generate_series(1, {DIMENSIONS}) d)"
    postgres.sql(
        f"INSERT INTO {tables[0]} SELECT n, md5(n::text) {numbers};"
        f"INSERT INTO {tables[1]} SELECT n, md5(n::text), {vector} {numbers}"
    )
    for _ in range(runs):
        agent.checkpoint()
    postgres.sql(f"TRUNCATE {', '.join(tables)}")
    events = agent.events("checkpoint")[-runs:]
    paused = [float(re.search(r"paused (\S+)", event.detail)[1]) for event in events]
    return spread(paused), spread([event.seconds for event in events])


def measure(agent, postgres, options):
    instance = agent.call(control.WAKE).id
    tables = [table.format(instance) for table in TABLES]
    times = {}
    for rows in (1_000, 10_000):
        paused, whole = pauses(agent, postgres, tables, rows, options.runs)
        times |= {f"paused_seconds_{rows}": paused, f"checkpoint_seconds_{rows}": whole}
        print(f"{rows} rows: paused {paused}, in all {whole}", flush=True)
    agent.ask("/run", "on")
    counts = {"restores": 0, "incoherent_restores": 0, "incoherent_uncoordinated": 0}
    for _ in range(options.restores):
        together, apart, facts = cycle(agent, postgres, tables)
        counts["restores"] += 1
        counts["incoherent_restores"] += not together
        counts["incoherent_uncoordinated"] += not apart
        counts["facts"] = facts
        print(counts, flush=True)
    return counts | times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--restores", type=int, default=30)
    parser.add_argument("--runs", type=int, default=3, help="checkpoints at each size")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as work,
        Lab.running(Path(work, "lab")) as lab,
        Postgres() as postgres,
    ):
        declare(lab)
        lab.run("apply", "--yes")
        agent = lab_host.Host(lab).agent(AGENT)
        with lab_stores.relayed(lab, {lab_stores.POSTGRES: postgres.port}):
            try:
                result = measure(agent, postgres, options)
            finally:
                agent.erase()
                agent.host.disconnect()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
