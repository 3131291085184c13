"""An agent that keeps each fact in RAM and in Chroma, through Chroma's released client."""

import functools
import importlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from fleetspec.guest import sdk

os.environ["ANONYMIZED_TELEMETRY"] = "False"
sys.path.append("/app/packages")

facts = []
# An emulated guest takes longer over this import than a start may take.
loading = threading.Thread(target=importlib.import_module, args=["chromadb"])


def setting(name):
    return sdk.secret(f"FLEETSPEC_{name}")


@functools.cache
def collection():
    import chromadb

    client = chromadb.HttpClient(setting("VECTOR_INDEX_URL"))
    index = {"hnsw": {"space": setting("EMBEDDING_METRIC")}}
    return client.get_or_create_collection("facts", configuration=index, embedding_function=None)


def vector(text):
    return [float(ord(letter)) for letter in text[: int(setting("EMBEDDING_DIMENSIONS"))]]


def write(fact):
    collection().add(str(len(facts)), vector(fact), documents=fact)
    facts.append(fact)


def state():
    return {"ram": facts, "chroma": collection().get()["documents"]}


@sdk.quiesce
def quiesce():
    """It writes only during a request."""


@sdk.after_restore
def after_restore():
    collection.cache_clear()


@sdk.verify
def verify():
    if sdk.reason() == "drill" and facts:  # The scratch instance of an apply has no store.
        write("written by a drill")
        return state()["chroma"] == facts
    return True


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/write":
            self.answer(write(text))
        else:
            self.answer(collection().query(vector(text), n_results=1)["documents"][0])

    def do_GET(self):
        self.answer(not loading.is_alive() if self.path == "/loaded" else state())

    def answer(self, value):
        body = json.dumps(value).encode() + b"\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


server = HTTPServer(("", 8080), Handler)
loading.start()
server.serve_forever()
