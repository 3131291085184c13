"""A LangGraph checkpointer that reconnects after a sleep, a restore or a database restart.

It needs langgraph-checkpoint-postgres, and psycopg[binary,pool] 3.3 or later.
"""

import contextlib
import os

from langgraph.checkpoint.postgres import PostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from fleetspec.guest import sdk


@contextlib.contextmanager
def postgres_saver(variable="FLEETSPEC_MEMORY_URL"):
    with ConnectionPool(
        # Each new connection reads the URL again, because a fork or a restore can change it.
        lambda: sdk.secret(variable) or os.environ[variable],
        check=ConnectionPool.check_connection,  # replaces a dead connection before it is used
        min_size=1,
        kwargs={"autocommit": True, "prepare_threshold": None, "row_factory": dict_row},
    ) as pool:
        saver = PostgresSaver(pool)
        saver.setup()
        yield saver
