"""Reads the dimensions and metrics of a schema's vector columns, for the embedding pin."""

from fleetspec.scheduler.stores.postgres.sessions import Session
from fleetspec.scheduler.stores.records import VectorColumn
from fleetspec.scheduler.system.errors import harmless

_METRICS = {"cosine": "cosine", "l2": "l2", "ip": "inner_product", "l1": "l1"}
# An index's key is the column itself, or an expression such as a cast to a number of dimensions.
_COLUMNS = """
SELECT relname || '.' || attname, atttypmod,
  CASE WHEN atttypmod < 0 AND typname <> 'sparsevec'
    AND has_column_privilege(c.oid, attnum, 'SELECT')
    THEN format(
      'SELECT DISTINCT %s.vector_dims(v)
       FROM (SELECT %I FROM %s WHERE %2$I IS NOT NULL LIMIT 1000) s(v)',
      typnamespace::regnamespace, attname, c.oid::regclass) END,
  ARRAY(
    SELECT DISTINCT split_part(opcname, '_', 2)
    FROM pg_index JOIN pg_opclass o ON o.oid = indclass[0]
    WHERE indrelid = c.oid AND opcnamespace = typnamespace AND (indkey[0] = attnum OR indkey[0] = 0
      AND EXISTS (SELECT FROM pg_depend WHERE (classid, objid, refobjid, refobjsubid)
        = ('pg_class'::regclass, indexrelid, c.oid, attnum)))
  )
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
JOIN pg_attribute ON attrelid = c.oid AND NOT attisdropped JOIN pg_type t ON t.oid = atttypid
WHERE nspname = $1 AND relkind IN ('r', 'p') AND typname IN ('vector', 'halfvec', 'sparsevec')
  AND typnamespace = (SELECT extnamespace FROM pg_extension WHERE extname = 'vector')
ORDER BY 1 LIMIT 1000
"""


async def columns(session: Session, schema: str) -> list[VectorColumn]:
    found = []
    for name, declared, sampling, classes in await session.fetch(_COLUMNS, schema):
        dimensions = [declared] if declared > 0 else []
        if sampling:
            dimensions = sorted(row[0] for row in await session.fetch(sampling))[:10]
        metrics = sorted(_METRICS[word] for word in classes if word in _METRICS)
        found.append(
            VectorColumn(name=harmless(name), dimensions=tuple(dimensions), metrics=tuple(metrics))
        )
    return found
