"""The query that lists each object in the schema $1, with the SQL that recreates it.

The schema must be first on the search path, so that the generated SQL does not name it.

`sql` is NULL for an unsupported object, and `kind` then gives the reason. It is empty if another
object's SQL creates this one. `shape` is what the fingerprint covers besides the name. It has no
expressions, because PostgreSQL may print an expression differently after a reload.
"""

# ruff: noqa: E501

QUERY = """
WITH schema AS (
  SELECT oid, quote_ident(nspname) || '.' AS prefix FROM pg_namespace WHERE nspname = $1
), relation AS (
  SELECT c.*, quote_ident(relname) AS name, prefix,
    coalesce((SELECT ' WITH (' || string_agg(format('%I=%L', option_name, option_value), ', ') || ')'
              FROM pg_options_to_table(reloptions)), '') AS options
  FROM pg_class c JOIN schema ON relnamespace = schema.oid
), type AS (
  SELECT t.*, quote_ident(typname) AS name FROM pg_type t JOIN schema ON typnamespace = schema.oid
), columns AS (
  SELECT attrelid,
    string_agg(format('%I %s', attname, format_type(atttypid, atttypmod)), ', ' ORDER BY attnum) AS shape,
    string_agg(concat(
      format('%I %s', attname, format_type(atttypid, atttypmod)),
      CASE attcompression WHEN 'p' THEN ' COMPRESSION pglz' WHEN 'l' THEN ' COMPRESSION lz4' END,
      CASE WHEN attcollation <> typcollation THEN ' COLLATE ' || attcollation::regcollation::text END,
      CASE WHEN attgenerated <> '' THEN format(' GENERATED ALWAYS AS (%s) %s', pg_get_expr(adbin, adrelid),
        CASE attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END,
      -- From version 18 it is a constraint, with a name.
      CASE WHEN attnotnull AND NOT EXISTS (
        SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'n' AND conkey = ARRAY[attnum]
      ) THEN ' NOT NULL' END
    ), ', ' ORDER BY attnum) AS definitions,
    string_agg(concat(
      CASE WHEN attstorage <> typstorage THEN format('; ALTER TABLE ONLY %s ALTER %I SET STORAGE %s', r.name, attname,
        CASE attstorage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END) END,
      CASE WHEN attstattarget >= 0
        THEN format('; ALTER TABLE ONLY %s ALTER %I SET STATISTICS %s', r.name, attname, attstattarget) END,
      CASE WHEN attoptions IS NOT NULL
        THEN format('; ALTER TABLE ONLY %s ALTER %I SET (%s)', r.name, attname, array_to_string(attoptions, ', ')) END
    ), '' ORDER BY attnum) AS tuning
  FROM relation r
  JOIN pg_attribute ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped
  JOIN pg_type t ON t.oid = atttypid
  LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
  WHERE relkind IN ('r', 'p', 'c')
  GROUP BY attrelid
), object(catalog, id, kind, name, target, sql, shape) AS (
  SELECT 'pg_type', t.oid, 'type', name, 'TYPE ' || name,
    format('CREATE TYPE %s AS ENUM (%s)', name, labels), labels
  FROM type t, LATERAL (
    SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) AS labels
    FROM pg_enum WHERE enumtypid = t.oid
  ) e WHERE typtype = 'e'
UNION ALL
  SELECT 'pg_type', reltype, 'type', name, 'TYPE ' || name,
    format('CREATE TYPE %s AS (%s)', name, definitions), shape
  FROM relation r LEFT JOIN columns ON attrelid = r.oid WHERE relkind = 'c'
UNION ALL
  SELECT 'pg_type', t.oid, 'type', name, 'DOMAIN ' || name,
    concat(format('CREATE DOMAIN %s AS %s', name, format_type(t.typbasetype, t.typtypmod)),
      CASE WHEN t.typcollation <> base.typcollation THEN ' COLLATE ' || t.typcollation::regcollation::text END,
      ' DEFAULT ' || pg_get_expr(t.typdefaultbin, 0), CASE WHEN t.typnotnull THEN ' NOT NULL' END),
    format_type(t.typbasetype, t.typtypmod)
  FROM type t JOIN pg_type base ON base.oid = t.typbasetype
UNION ALL
  SELECT 'pg_constraint', c.oid,
    CASE WHEN contype = 'n' THEN 'part' WHEN convalidated THEN 'domain constraint' ELSE 'constraint' END,
    format('%I on %s', conname, name), format('CONSTRAINT %I ON DOMAIN %s', conname, name),
    CASE contype WHEN 'n' THEN ''
      ELSE format('ALTER DOMAIN %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid)) END, ''
  FROM type t JOIN pg_constraint c ON contypid = t.oid
UNION ALL
  SELECT 'pg_proc', p.oid, 'function', signature, 'ROUTINE ' || signature,
    overlay(definition PLACING '' FROM strpos(definition, prefix) FOR length(prefix)), prosrc
  FROM pg_proc p JOIN schema ON pronamespace = schema.oid, LATERAL (
    SELECT CASE WHEN prokind <> 'a' THEN pg_get_functiondef(p.oid) END AS definition,
      format('%I(%s)', proname, oidvectortypes(proargtypes)) AS signature
  ) d WHERE prokind <> 'a'
UNION ALL
  SELECT 'pg_class', r.oid, coalesce(problem, 'table'), name, 'TABLE ' || name,
    CASE WHEN problem IS NULL THEN concat(
      format('CREATE %sTABLE %s (%s)', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END, name, definitions),
      ' PARTITION BY ' || pg_get_partkeydef(r.oid),
      (SELECT format(' USING %I', amname) FROM pg_am a WHERE a.oid = relam AND amname <> 'heap'),
      options, tuning,
      CASE WHEN relreplident IN ('f', 'n') THEN format('; ALTER TABLE %s REPLICA IDENTITY %s', name,
        CASE relreplident WHEN 'f' THEN 'FULL' ELSE 'NOTHING' END) END,
      CASE WHEN relispartition THEN format('; ALTER TABLE %s ATTACH PARTITION %s %s',
        parent::regclass, name, pg_get_expr(relpartbound, r.oid)) END
    ) END, shape
  FROM relation r LEFT JOIN columns ON attrelid = r.oid,
    LATERAL (SELECT min(inhparent) AS parent FROM pg_inherits WHERE inhrelid = r.oid) i,
    LATERAL (SELECT CASE
      WHEN relrowsecurity OR relforcerowsecurity THEN 'row security on table'
      WHEN reloftype <> 0 THEN 'typed table'
      WHEN parent IS NOT NULL AND NOT relispartition THEN 'inheriting table' END AS problem) p
  WHERE relkind IN ('r', 'p')
UNION ALL
  SELECT 'pg_class', r.oid, CASE deptype WHEN 'i' THEN 'identity' ELSE 'sequence' END, name, 'SEQUENCE ' || name,
    CASE deptype WHEN 'i' THEN format('ALTER TABLE %s ALTER %I ADD GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)',
      attrelid::regclass, attname, CASE attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END, name, settings)
    ELSE concat(format('CREATE %sSEQUENCE %s AS %s %s', CASE relpersistence WHEN 'u' THEN 'UNLOGGED ' END,
      name, format_type(seqtypid, NULL), settings),
      ' OWNED BY ' || attrelid::regclass::text || '.' || quote_ident(attname)) END, settings
  FROM relation r JOIN pg_sequence ON seqrelid = r.oid
  LEFT JOIN pg_depend ON (classid, objid, refclassid) = ('pg_class'::regclass, r.oid, 'pg_class'::regclass)
    AND deptype IN ('a', 'i')
  LEFT JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid),
    LATERAL (SELECT format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s%s', seqincrement, seqmin,
      seqmax, seqstart, seqcache, CASE WHEN seqcycle THEN ' CYCLE' END) AS settings) s
UNION ALL
  SELECT 'pg_attrdef', d.oid, 'default', format('%s.%I', name, attname), '',
    format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', name, attname, pg_get_expr(adbin, adrelid)), ''
  FROM relation r JOIN pg_attrdef d ON adrelid = r.oid JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
  WHERE attgenerated = ''
UNION ALL
  SELECT 'pg_constraint', c.oid,
    CASE WHEN derived THEN 'part' WHEN contype = 'n' THEN 'not null' ELSE 'constraint' END,
    format('%I on %s', conname, name), format('CONSTRAINT %I ON %s', conname, name),
    CASE WHEN derived THEN ''
      ELSE format('ALTER TABLE %s ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid)) END, ''
  FROM relation r JOIN pg_constraint c ON conrelid = r.oid, LATERAL (
    SELECT contype = 't' OR contype IN ('c', 'n', 'f') AND (coninhcount > 0 OR conparentid <> 0) AS derived
  ) d
UNION ALL
  SELECT 'pg_class', r.oid, CASE WHEN indisvalid THEN 'index' ELSE 'invalid index' END, r.name, 'INDEX ' || r.name,
    CASE WHEN indisvalid THEN concat_ws('; ',
      CASE WHEN NOT EXISTS (
        SELECT FROM pg_constraint WHERE (conrelid, conindid) = (indrelid, r.oid) AND contype IN ('p', 'u', 'x')
      ) THEN head || substr(pg_get_indexdef(r.oid),
        length(head || t.prefix) + CASE r.relkind WHEN 'I' THEN length('ONLY ') ELSE 0 END + 1) END,
      CASE WHEN indisclustered THEN format('ALTER TABLE %s CLUSTER ON %s', t.name, r.name) END,
      CASE WHEN indisreplident THEN format('ALTER TABLE %s REPLICA IDENTITY USING INDEX %s', t.name, r.name) END
    ) END, indclass.names
  FROM relation r JOIN pg_index ON indexrelid = r.oid JOIN relation t ON t.oid = indrelid,
    LATERAL (SELECT format('CREATE %sINDEX %s ON %s', CASE WHEN indisunique THEN 'UNIQUE ' END, r.name, t.name) AS head) h,
    LATERAL (SELECT string_agg(opcname, ' ' ORDER BY n) AS names
             FROM unnest(indclass::oid[]) WITH ORDINALITY u(id, n) JOIN pg_opclass o ON o.oid = u.id) indclass
UNION ALL
  SELECT 'pg_class', oid, 'view', name, 'VIEW ' || name,
    format('CREATE VIEW %s%s AS %s', name, options, rtrim(pg_get_viewdef(oid), ';')), ''
  FROM relation WHERE relkind = 'v'
UNION ALL
  SELECT 'pg_class', oid, 'materialized view', name, 'MATERIALIZED VIEW ' || name,
    format('CREATE MATERIALIZED VIEW %s%s AS %s WITH %sDATA', name, options, rtrim(pg_get_viewdef(oid), ';'),
      CASE WHEN NOT relispopulated THEN 'NO ' END), ''
  FROM relation WHERE relkind = 'm'
UNION ALL
  SELECT 'pg_trigger', t.oid, 'trigger', format('%I on %s', tgname, name), format('TRIGGER %I ON %s', tgname, name),
    concat_ws('; ',
      CASE WHEN tgparentid = 0 THEN overlay(definition PLACING ' ON ' FROM strpos(definition, ' ON ' || prefix)
        FOR length(' ON ' || prefix)) END,
      CASE WHEN tgenabled <> 'O' OR tgparentid <> 0 THEN format('ALTER TABLE ONLY %s %s TRIGGER %I', name,
        CASE tgenabled WHEN 'D' THEN 'DISABLE' WHEN 'R' THEN 'ENABLE REPLICA' WHEN 'A' THEN 'ENABLE ALWAYS'
          ELSE 'ENABLE' END, tgname) END
    ), tgenabled::text
  FROM relation r JOIN pg_trigger t ON tgrelid = r.oid AND NOT tgisinternal, pg_get_triggerdef(t.oid) AS definition
)
SELECT catalog::regclass::oid AS catalog, id, kind, name, coalesce(shape, '') AS shape,
  sql || coalesce((
    SELECT string_agg(format('; COMMENT ON %s IS %L',
      CASE objsubid WHEN 0 THEN target ELSE format('COLUMN %s.%I', name, attname) END, description), '' ORDER BY objsubid)
    FROM pg_description LEFT JOIN pg_attribute ON (attrelid, attnum) = (objoid, objsubid)
    WHERE (objoid, classoid) = (id, catalog::regclass) OR (objoid, classoid) = (
      CASE catalog WHEN 'pg_type' THEN (SELECT typrelid FROM type WHERE oid = id) END, 'pg_class'::regclass)
  ), '') AS sql
FROM object
"""
