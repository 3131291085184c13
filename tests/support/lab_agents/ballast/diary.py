"""Adds notes to the agent with a heap, which it keeps in SQLite behind a write log."""

from ballast import app
from main import sql

from fleetspec.guest import sdk

replayed = []
sql("CREATE TABLE IF NOT EXISTS notes (entry INTEGER PRIMARY KEY, text TEXT)")


def keep(index, text):
    sql("INSERT OR IGNORE INTO notes VALUES (?, ?)", index, text)


@sdk.replay
def redo(logged):
    replayed.append(logged.entry["text"])
    keep(logged.index, logged.entry["text"])


@app.post("/notes")
def add(text: str):
    keep(index := sdk.append({"text": text}), text)
    return index


@app.get("/notes")
def notes():
    kept = [text for (text,) in sql("SELECT text FROM notes ORDER BY entry")]
    return {"kept": kept, "replayed": replayed}
