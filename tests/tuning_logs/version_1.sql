-- A log as version 1 stored it. Users have such files, so this one never changes.
PRAGMA user_version = 1;
PRAGMA application_id = 1415015527;
CREATE TABLE tasks (
    key TEXT PRIMARY KEY NOT NULL,
    name TEXT NOT NULL,
    expression TEXT NOT NULL,
    flops INTEGER NOT NULL,
    descriptor TEXT NOT NULL
);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    uid TEXT NOT NULL UNIQUE,
    task TEXT NOT NULL,
    target TEXT NOT NULL,
    rule TEXT NOT NULL,
    status TEXT NOT NULL,
    seconds REAL,
    predicted REAL,
    winner INTEGER NOT NULL DEFAULT 0,
    retired INTEGER NOT NULL DEFAULT 0,
    job TEXT NOT NULL DEFAULT '',
    created REAL NOT NULL,
    error TEXT NOT NULL DEFAULT '',
    trace TEXT NOT NULL
);
CREATE INDEX trials_by_task ON trials (task, target, created);
CREATE INDEX trials_by_age ON trials (created);
CREATE INDEX winners ON trials (task, target, seconds) WHERE winner = 1;
INSERT INTO tasks VALUES ('aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa', 'copy', 'B[i] = A[i]', 0, '[1.0, 0.5]');
INSERT INTO trials VALUES (1, 'u1', 'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa', 'zen3', 'injective@1', 'ok', 0.003, NULL, 0, 1, 'job', 1.0, '', '[["split", 8]]');
INSERT INTO trials VALUES (2, 'u2', 'aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa', 'zen3', 'injective@1', 'ok', 0.002, 0.001, 1, 0, 'job', 2.0, '', '[["split", 16]]');
