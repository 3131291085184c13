-- One of each kind of object that a capture carries, with names that need quoting.
CREATE TYPE mood AS ENUM ('calm', 'it''s odd');
CREATE TYPE "a pair" AS (l int, r text COLLATE "C");
COMMENT ON COLUMN "a pair".l IS 'left';
CREATE FUNCTION positive(n int) RETURNS bool IMMUTABLE LANGUAGE sql RETURN n > 0;
CREATE DOMAIN score AS int DEFAULT 1 NOT NULL CONSTRAINT good CHECK (positive(VALUE));
CREATE SEQUENCE tickets AS smallint START 10 INCREMENT 5 CYCLE;
CREATE TABLE facts (
  id bigint GENERATED ALWAYS AS IDENTITY (START 100) PRIMARY KEY,
  gone int,
  body text NOT NULL,
  state varchar(9) DEFAULT 'new' CHECK (state IN ('new', 'old')),
  size int GENERATED ALWAYS AS (length(body)) STORED,
  mood mood DEFAULT 'calm', pair "a pair", scores score[], ticket int DEFAULT nextval('tickets'),
  at timestamptz DEFAULT '2026-01-02 03:04:05.678+02', span interval DEFAULT '-1 day 2 hours',
  ratio float8 DEFAULT 0.1::float8 + 0.2::float8, raw bytea DEFAULT '\x00ff0a', doc jsonb
) WITH (fillfactor = 70);
ALTER TABLE facts DROP gone, ALTER raw SET STORAGE EXTERNAL, ALTER body SET STATISTICS 50,
  ALTER body SET (n_distinct = 5), REPLICA IDENTITY FULL, CLUSTER ON facts_pkey;
COMMENT ON TABLE facts IS 'it''s \ known';
COMMENT ON COLUMN facts.body IS 'the text';
COMMENT ON INDEX facts_pkey IS 'the key';
COMMENT ON CONSTRAINT facts_state_check ON facts IS 'two states';
CREATE UNIQUE INDEX "by ON body" ON facts (lower(body)) INCLUDE (mood) WHERE positive(size);
CREATE INDEX ON facts USING gin (doc jsonb_path_ops);
CREATE TABLE "x""; DROP TABLE facts; --
%s $1" (
  "a'b	c" serial PRIMARY KEY, fact bigint REFERENCES facts ON DELETE CASCADE DEFERRABLE,
  during int4range, EXCLUDE USING gist (during WITH &&)
);
CREATE UNLOGGED TABLE keyless (word text);
CREATE TABLE no_columns ();
CREATE TABLE path (line int);
CREATE TABLE log (id serial, day int NOT NULL CHECK (day >= 0), fact bigint REFERENCES facts, PRIMARY KEY (id, day))
  PARTITION BY RANGE (day);
CREATE TABLE early PARTITION OF log FOR VALUES FROM (0) TO (10);
CREATE TABLE rest PARTITION OF log DEFAULT PARTITION BY HASH (id);
CREATE TABLE rest_0 PARTITION OF rest FOR VALUES WITH (MODULUS 1, REMAINDER 0);
CREATE INDEX by_fact ON log (fact);
ALTER INDEX early_fact_idx RENAME TO renamed;
CREATE TABLE remarks (id int, day int, FOREIGN KEY (id, day) REFERENCES log);
CREATE FUNCTION remember() RETURNS trigger LANGUAGE plpgsql
  AS $$ BEGIN INSERT INTO keyless VALUES ('seen'); RETURN NEW; END $$;
CREATE TRIGGER noting AFTER INSERT ON facts FOR EACH ROW WHEN (NEW.body <> '') EXECUTE FUNCTION remember();
CREATE TRIGGER logging AFTER INSERT ON log FOR EACH ROW EXECUTE FUNCTION remember();
ALTER TABLE early DISABLE TRIGGER logging;
CREATE CONSTRAINT TRIGGER later AFTER UPDATE ON facts DEFERRABLE FOR EACH ROW EXECUTE FUNCTION remember();
CREATE VIEW grouped WITH (security_barrier) AS SELECT id, body, count(*) FROM facts GROUP BY id;
CREATE FUNCTION groups() RETURNS SETOF grouped LANGUAGE sql BEGIN ATOMIC SELECT * FROM grouped; END;
CREATE PROCEDURE forget(n int DEFAULT 1) LANGUAGE sql AS 'DELETE FROM facts WHERE id = n';
COMMENT ON PROCEDURE forget IS 'one fact';
CREATE MATERIALIZED VIEW totals AS SELECT count(*) AS n FROM facts;
CREATE UNIQUE INDEX ON totals (n);
CREATE VIEW a_total AS SELECT n FROM totals;

INSERT INTO facts (body, pair, scores, doc) VALUES
  (E'tab\there\nnew line \\. \\N é 🙂', (1, 'a,"b'), '{1,2}', '{"b": 1, "a": [null]}'), ('plain', NULL, NULL, NULL);
INSERT INTO "x""; DROP TABLE facts; --
%s $1" (fact, during) VALUES (100, '[1,5)');
INSERT INTO keyless VALUES (NULL), (''), ('\.');
INSERT INTO no_columns DEFAULT VALUES;
INSERT INTO log (day, fact) VALUES (1, 100), (50, 101);
INSERT INTO remarks VALUES (1, 1);
ALTER TABLE keyless ADD CONSTRAINT unchecked CHECK (word <> 'seen' OR word <> '') NOT VALID;
ALTER TABLE remarks ADD CONSTRAINT broken CHECK (day > 5) NOT VALID;
REFRESH MATERIALIZED VIEW totals;
