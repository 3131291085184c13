"""A chat agent for one user. It streams a model's replies, and keeps the conversation in SQLite."""

import contextlib
import json
import os
import sqlite3

import httpx
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

PROMPT = "You are a helpful assistant."
DATABASE = os.environ.get("DATABASE", "/data/chat.db")
MODEL = os.environ.get("MODEL", "gpt-4o-mini")

app = FastAPI()
# The gateway adds the API key, so the agent never has it.
model = httpx.AsyncClient(base_url=os.environ.get("FLEETSPEC_SERVICE_MODEL_URL", ""), timeout=600)


class Message(BaseModel):
    text: str


def sql(statement, *values):
    with contextlib.closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS messages (role TEXT, content TEXT)")
        return database.execute(statement, values).fetchall()


@app.get("/history")
async def history():
    rows = sql("SELECT role, content FROM messages ORDER BY rowid")
    return [{"role": role, "content": content} for role, content in rows]


@app.post("/chat")
async def chat(message: Message):
    messages = [{"role": "system", "content": PROMPT}, *await history()]
    messages.append({"role": "user", "content": message.text})
    body = {"model": MODEL, "messages": messages, "stream": True}
    reply = await model.send(
        model.build_request("POST", "chat/completions", json=body), stream=True
    )
    if reply.is_error:
        await reply.aclose()
        raise HTTPException(502, f"the model answered with status {reply.status_code}")
    sql("INSERT INTO messages VALUES ('user', ?)", message.text)
    return StreamingResponse(relay(reply), media_type="text/plain")


async def relay(reply):
    said = ""
    try:
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                for choice in json.loads(line.removeprefix("data: "))["choices"]:
                    piece = choice["delta"].get("content") or ""
                    said += piece
                    yield piece
    finally:
        sql("INSERT INTO messages VALUES ('assistant', ?)", said)
        await reply.aclose()
