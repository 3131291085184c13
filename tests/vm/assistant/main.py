"""An ordinary FastAPI agent. It knows nothing of fleetspec, and keeps SQLite beside its code."""

import contextlib
import os
import sqlite3
import urllib.request

from fastapi import BackgroundTasks, FastAPI, Request

VERSION = 1
API_KEY = os.environ["API_KEY"]
heard = []  # only in this process's memory


def sql(statement, *values):
    with contextlib.closing(sqlite3.connect("chat.db")) as database, database:
        return [text for (text,) in database.execute(statement, values)]


def say(text):
    sql("INSERT INTO messages VALUES (?)", text)


@contextlib.asynccontextmanager
async def lifespan(_):
    sql("CREATE TABLE IF NOT EXISTS messages (text TEXT)")
    yield
    say(f"version {VERSION} stopped")


app = FastAPI(lifespan=lifespan)


@app.get("/chat")
def conversation():
    messages = sql("SELECT text FROM messages ORDER BY rowid")
    return {"version": VERSION, "key": API_KEY, "heard": heard, "messages": messages}


@app.post("/chat")
async def chat(request: Request):
    heard.append((await request.body()).decode())
    say(heard[-1])
    return conversation()


def research():
    with urllib.request.urlopen(os.environ["RESEARCH_URL"]) as reply:
        say(reply.read().decode())


@app.post("/jobs", status_code=202)
def start_job(jobs: BackgroundTasks):
    jobs.add_task(research)
    return {}
