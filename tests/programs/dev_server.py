"""Stands in for a dev server: it logs to standard output, and keeps adding rows to a database that it holds open."""

import itertools
import sqlite3
import time


def main() -> None:
    database = sqlite3.connect("app.db", isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    for number in itertools.count(1):
        database.execute("INSERT INTO rows VALUES ('server')")
        print(f"request {number}", flush=True)
        time.sleep(0.02)


if __name__ == "__main__":
    main()
