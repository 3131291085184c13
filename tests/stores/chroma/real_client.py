"""Uses Chroma's released client as an agent would. It runs with that client's packages."""

import asyncio
import os
import sys

import chromadb
from chromadb import errors

URL, DATABASE = os.environ["URL"], os.environ["DATABASE"]


class Lengths(chromadb.EmbeddingFunction):
    def __init__(self):
        pass

    def __call__(self, input):
        return [[len(text), 3.0] for text in input]

    @staticmethod
    def name():
        return "lengths"

    def get_config(self):
        return {"scale": 0.1}

    @staticmethod
    def build_from_config(config):
        return Lengths()


def fails(kind, work, *arguments):
    try:
        work(*arguments)
    except kind:
        return
    raise AssertionError(f"{work} did not raise {kind}")


def fill(client):
    notes = client.create_collection(
        "draft", embedding_function=Lengths(), metadata={"hnsw:space": "cosine"}
    )
    notes.modify(name="notes")
    tags = [{"tags": ["x", "y"]}, {"at": 1798787753.1234567}, None]
    notes.add(["a", "b", "c"], documents=["a", "a longer one", "gone"], metadatas=tags)
    notes.update("a", documents="hi")
    notes.upsert("d", documents="the longest one of them all")
    notes.delete(["c"])
    schema = chromadb.Schema().delete_index(chromadb.StringInvertedIndexConfig(), "blob")
    client.create_collection("tuned", schema=schema).add("a", [1.0], {"blob": "x", "n": 1})
    client.get_or_create_collection("passing")
    client.delete_collection("passing")


def read(client):
    assert client.heartbeat() and client.get_version() and client.count_collections() == 2
    assert sorted(each.name for each in client.list_collections()) == ["notes", "tuned"]
    notes = client.get_collection("notes", embedding_function=Lengths())
    assert notes.configuration_json["embedding_function"]["name"] == "lengths"
    assert notes.count() == len(notes.peek()["ids"]) == 3
    assert notes.query(query_texts="ho", n_results=1)["documents"] == [["hi"]]
    assert notes.get(where={"at": 1798787753.1234567})["ids"] == ["b"]
    assert notes.get(where={"tags": {"$contains": "y"}})["ids"] == ["a"]
    assert notes.get(where_document={"$contains": "longest"})["ids"] == ["d"]
    blob = client.get_collection("tuned").schema.keys["blob"]
    assert not blob.string.string_inverted_index.enabled
    assert client.get_collection_by_id(notes.id).name == "notes"
    fails(errors.NotFoundError, client.get_collection, "passing")
    fails(errors.InvalidArgumentError, client.create_collection, "fleetspec_stage_x")
    fails(errors.InvalidArgumentError, notes.add, "e", [1.0, 2.0, 3.0])
    fails(errors.AuthorizationError, client.reset)


async def count_without_blocking():
    client = await chromadb.AsyncHttpClient(URL, database=DATABASE)
    return await (await client.get_collection("tuned")).count()


if sys.argv[1] == "fill":
    fill(chromadb.HttpClient(URL))
read(chromadb.HttpClient(URL, database=DATABASE))
assert asyncio.run(count_without_blocking()) == 1
