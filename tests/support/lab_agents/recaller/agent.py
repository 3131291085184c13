"""An agent whose memory spans stores: each fact goes to RAM, PostgreSQL, pgvector and Redis."""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import psycopg2

from fleetspec.guest import sdk

facts = []
restored_with = None
databases = {}
writing = threading.Lock()
quiet = threading.Event()
running = threading.Event()


def setting(name):
    return sdk.secret(f"FLEETSPEC_{name}")


def sql(store, statement, *values):
    if store not in databases:
        databases[store] = psycopg2.connect(setting(f"{store}_URL"))
        databases[store].autocommit = True
    with databases[store].cursor() as cursor:
        cursor.execute(statement, values)
        return [row[0] for row in cursor] if cursor.description else None


def redis(*words):
    url = urlsplit(setting("MEMORY_2_URL"))
    with socket.create_connection((url.hostname, url.port)) as connection:
        lines = f"AUTH {url.username} {url.password}\r\n{' '.join(words)}\r\nQUIT\r\n"
        connection.sendall(lines.encode())
        answers = connection.makefile().read().split()
    assert answers[0] == "+OK" and not answers[1].startswith("-"), answers
    return [word for word in answers[1:-1] if word[0] not in "*$:"]


def write(fact, latency=0):
    vector = [ord(fact[n % len(fact)]) for n in range(int(setting("EMBEDDING_DIMENSIONS")))]
    with writing:
        facts.append(fact)
        row, slowly = (len(facts), fact), f"FROM pg_sleep({latency})"
        sql("MEMORY", f"INSERT INTO facts SELECT %s, %s {slowly}", *row)
        sql("VECTOR_INDEX", f"INSERT INTO vectors SELECT %s, %s, %s {slowly}", *row, vector)
        if setting("MEMORY_2_URL"):
            redis("RPUSH", setting("MEMORY_2_PREFIX") + "facts", fact.replace(" ", "_"))


def write_forever():
    """The server takes a while over each row, or this would take all of a lab host's one CPU."""
    while running.wait():
        write(os.urandom(8).hex(), latency=0.1)


def state():
    with writing:
        found = {
            "ram": list(facts),
            "memory": sql("MEMORY", "SELECT fact FROM facts ORDER BY id"),
            "vector_index": sql("VECTOR_INDEX", "SELECT fact FROM vectors ORDER BY id"),
        }
        if setting("MEMORY_2_URL"):
            listed = redis("LRANGE", setting("MEMORY_2_PREFIX") + "facts", "0", "-1")
            found["memory_2"] = [fact.replace("_", " ") for fact in listed]
    return found


@sdk.quiesce
def quiesce():
    if Path("/data/cannot-quiesce").exists():
        raise RuntimeError("a writer is stuck")
    if not quiet.is_set():
        writing.acquire()
        quiet.set()


@sdk.after_restore
def after_restore():
    global restored_with
    if sdk.reason() != "resume":
        restored_with = len(facts)
        databases.clear()
    if quiet.is_set():
        quiet.clear()
        writing.release()


@sdk.verify
def verify():
    if sdk.reason() == "drill":
        write("written by a drill")
        return all(layer == facts for layer in state().values())
    return True


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/write":
            write(body)
            Path("/data/last-fact").write_text(body)
        else:
            running.set() if body == "on" else running.clear()
        self.answer(len(facts))

    def do_GET(self):
        if self.path == "/restored":
            self.answer(restored_with)
        elif self.path == "/prompt":
            self.answer(Path(setting("PROMPTS_DIR"), "system.md").read_text())
        else:
            self.answer(state())

    def answer(self, value):
        body = json.dumps(value).encode() + b"\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if sdk.instance():  # and not while a template is baked
    size = int(os.environ["FLEETSPEC_EMBEDDING_DIMENSIONS"])
    sql("MEMORY", "CREATE TABLE IF NOT EXISTS facts (id int PRIMARY KEY, fact text)")
    columns = f"id int PRIMARY KEY, fact text, embedding vector({size})"
    sql("VECTOR_INDEX", f"CREATE TABLE IF NOT EXISTS vectors ({columns})")
    facts += sql("MEMORY", "SELECT fact FROM facts ORDER BY id")
threading.Thread(target=write_forever, daemon=True).start()
ThreadingHTTPServer(("", 8080), Handler).serve_forever()
