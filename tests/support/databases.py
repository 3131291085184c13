"""A real scheduler leaves its databases to its exit, but one test process has many schedulers."""


def close_databases(manager):
    for database in (manager.database, manager.ledger, manager.metering.meter):
        database._reader.close()
        database._thread.submit(database._writer.close).result()
