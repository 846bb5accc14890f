"""The tables of names and of conversations. `PRAGMA user_version` counts the migrations applied.

In `sessions`, a row's `holder` is the session that has the name open, as `<program>.<session>`. A
name with none is idle, and is this row and nothing else. `conversations` says whose each one is,
whether or not it has a name. In both, "" is the application as a `principal`, and the shared one as
a `store`. Any other store is named after its principal.
"""

MIGRATIONS = [
    [
        """CREATE TABLE sessions (
            runtime TEXT NOT NULL, workspace TEXT NOT NULL, scope TEXT NOT NULL,
            principal TEXT NOT NULL, name TEXT NOT NULL, conversation TEXT, holder TEXT,
            PRIMARY KEY (runtime, workspace, scope, principal, name)
        ) WITHOUT ROWID""",
        "CREATE INDEX by_conversation ON sessions (runtime, workspace, conversation)",
    ],
    [
        # With row ids, or each index would hold the whole key once more.
        """CREATE TABLE names (
            runtime TEXT NOT NULL, workspace TEXT NOT NULL, scope TEXT NOT NULL,
            principal TEXT NOT NULL, name TEXT NOT NULL, conversation TEXT, holder TEXT,
            store TEXT NOT NULL DEFAULT '', birth TEXT NOT NULL DEFAULT '',
            has_context INTEGER NOT NULL DEFAULT 1, originals TEXT NOT NULL DEFAULT '{}',
            forget_at REAL, PRIMARY KEY (runtime, workspace, scope, principal, name)
        )""",
        """INSERT INTO names (runtime, workspace, scope, principal, name, conversation, holder)
            SELECT * FROM sessions""",
        "DROP TABLE sessions",
        "ALTER TABLE names RENAME TO sessions",
        "CREATE INDEX by_deadline ON sessions (forget_at) WHERE forget_at IS NOT NULL",
        "CREATE INDEX by_conversation ON sessions (runtime, conversation)",
        """CREATE TABLE counts (
            runtime TEXT, principal TEXT, names INTEGER, PRIMARY KEY (runtime, principal)
        ) WITHOUT ROWID""",
        "INSERT INTO counts SELECT runtime, principal, count(*) FROM sessions GROUP BY 1, 2",
        """CREATE TRIGGER count_up AFTER INSERT ON sessions BEGIN
            INSERT INTO counts VALUES (new.runtime, new.principal, 1)
            ON CONFLICT (runtime, principal) DO UPDATE SET names = names + 1;
        END""",
        """CREATE TRIGGER count_down AFTER DELETE ON sessions BEGIN
            UPDATE counts SET names = names - 1
            WHERE runtime = old.runtime AND principal = old.principal;
            DELETE FROM counts
            WHERE runtime = old.runtime AND principal = old.principal AND names = 0;
        END""",
        """CREATE TABLE conversations (
            runtime TEXT, id TEXT, store TEXT, birth TEXT, scope TEXT, principal TEXT,
            serial INTEGER, PRIMARY KEY (runtime, id, store)
        ) WITHOUT ROWID""",
        "CREATE INDEX by_owner ON conversations (runtime, principal, serial)",
        """INSERT OR IGNORE INTO conversations
            SELECT runtime, conversation, '', '', scope, principal, 0 FROM sessions
            WHERE conversation IS NOT NULL""",
    ],
]
