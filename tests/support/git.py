"""A git repository of prompts."""

import subprocess

from tests.support.specs import write


class Origin:
    def __init__(self, directory):
        self.directory, self.url = directory, f"file://{directory}"
        directory.mkdir()
        self.git("init", "-q", "-b", "main")
        self.first = self.commit({"system.md": "one"})

    def git(self, *arguments):
        line = ["git", "-c", "user.name=t", "-c", "user.email=t@fleetspec.invalid", *arguments]
        return subprocess.check_output(line, cwd=self.directory, text=True).strip()

    def commit(self, files):
        for name, content in files.items():
            write(self.directory, content, name)
        self.git("add", "-A")
        self.git("commit", "-q", "-m", "Change")
        return self.git("rev-parse", "HEAD")
