"""Talks to the probe program."""

from __future__ import annotations

import json
import subprocess
from typing import Any


class Refusal(Exception):
    """An InputError in the probe. Any other failure ends it."""


class Probe:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process

    def ask(self, call: str, **arguments: Any) -> Any:
        self.process.stdin.write(json.dumps({"call": call, **arguments}, ensure_ascii=False).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the probe ended with status {self.process.wait()}"
        reply = json.loads(line)
        if "refusal" in reply:
            raise Refusal(reply["refusal"])
        return reply["answer"]

    def load(self, definition: Any) -> None:
        self.ask("load", definition=json.dumps(definition))
