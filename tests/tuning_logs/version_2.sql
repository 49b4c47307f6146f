PRAGMA user_version = 2;
PRAGMA application_id = 1415015527;
BEGIN TRANSACTION;
CREATE TABLE decisions (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            subgraph TEXT NOT NULL,
            topic TEXT NOT NULL,
            target TEXT NOT NULL,
            value TEXT NOT NULL,
            ratio REAL,
            retired INTEGER NOT NULL DEFAULT 0,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL
        );
INSERT INTO "decisions" VALUES(1,'d1','ab12','layout','zen3','"row-major"',0.9,0,'job',6.0);
CREATE TABLE mixtures (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            model TEXT NOT NULL,
            name TEXT NOT NULL,
            target TEXT NOT NULL,
            rule TEXT NOT NULL,
            seconds REAL NOT NULL,
            ratio REAL NOT NULL,
            error REAL NOT NULL,
            confirmed INTEGER NOT NULL,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL,
            plan TEXT NOT NULL
        );
INSERT INTO "mixtures" VALUES(1,'m1','cd34','m.onnx','zen3','cpu@4',0.001,0.5,0.004,1,'job',7.0,'{"decisions": {}, "arithmetic": {}, "traces": {}}');
CREATE TABLE tasks (
    key TEXT PRIMARY KEY NOT NULL,
    name TEXT NOT NULL,
    expression TEXT NOT NULL,
    flops INTEGER NOT NULL,
    descriptor TEXT NOT NULL
);
INSERT INTO "tasks" VALUES('c9288cc056585278ecf10c31a993b2f19987c272c13f37cd08cb5af19e582761','double','x0: float32[64] = input
x1: float32[64] = lambda i0: x0[i0] * 2.0
return x1',64,'[1.0, 0.5]');
CREATE TABLE trials (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    uid TEXT NOT NULL UNIQUE,
    task TEXT NOT NULL,
    target TEXT NOT NULL,
    rule TEXT NOT NULL,
    status TEXT NOT NULL,
    seconds REAL,
    predicted REAL,
    job TEXT NOT NULL DEFAULT '',
    created REAL NOT NULL,
    error TEXT NOT NULL DEFAULT '',
    trace TEXT NOT NULL,
    features TEXT NOT NULL DEFAULT '[]'
);
INSERT INTO "trials" VALUES(1,'t1','c9288cc056585278ecf10c31a993b2f19987c272c13f37cd08cb5af19e582761','zen3','injective@1','ok',0.003,NULL,'job',1.0,'','{"version":1,"steps":[["decided",null,["1.width",8],{}],["split",1,[{"axis":[1,0]},8],{}]]}','[1.5,-20.0]');
INSERT INTO "trials" VALUES(2,'t2','c9288cc056585278ecf10c31a993b2f19987c272c13f37cd08cb5af19e582761','zen3','injective@1','crash',NULL,NULL,'job',3.0,'SIGSEGV','{"version":1,"steps":[["decided",null,["1.width",32],{}],["split",1,[{"axis":[1,0]},32],{}]]}','[1.5,-20.0]');
INSERT INTO "trials" VALUES(3,'t3','c9288cc056585278ecf10c31a993b2f19987c272c13f37cd08cb5af19e582761','zen3','injective@1','ok',0.0021,0.001,'job',4.0,'','{"version":1,"steps":[["decided",null,["1.width",16],{}],["split",1,[{"axis":[1,0]},16],{}]]}','[1.5,-20.0]');
CREATE TABLE uses (
            id INTEGER PRIMARY KEY,
            uid TEXT NOT NULL UNIQUE,
            task TEXT NOT NULL,
            target TEXT NOT NULL,
            name TEXT NOT NULL,
            share REAL NOT NULL,
            peak REAL,
            job TEXT NOT NULL DEFAULT '',
            created REAL NOT NULL
        );
INSERT INTO "uses" VALUES(1,'u1','c9288cc056585278ecf10c31a993b2f19987c272c13f37cd08cb5af19e582761','zen3','m.onnx',0.5,200.0,'job',8.0);
CREATE TABLE winners (
    id INTEGER PRIMARY KEY,
    uid TEXT NOT NULL UNIQUE,
    task TEXT NOT NULL,
    target TEXT NOT NULL,
    rule TEXT NOT NULL,
    seconds REAL NOT NULL,
    retired INTEGER NOT NULL DEFAULT 0,
    job TEXT NOT NULL DEFAULT '',
    created REAL NOT NULL,
    trace TEXT NOT NULL
);
INSERT INTO "winners" VALUES(1,'w1','c9288cc056585278ecf10c31a993b2f19987c272c13f37cd08cb5af19e582761','zen3','injective@1',0.003,1,'job',2.0,'{"version":1,"steps":[["decided",null,["1.width",8],{}],["split",1,[{"axis":[1,0]},8],{}]]}');
INSERT INTO "winners" VALUES(2,'w2','c9288cc056585278ecf10c31a993b2f19987c272c13f37cd08cb5af19e582761','zen3','injective@1',0.002,0,'job',5.0,'{"version":1,"steps":[["decided",null,["1.width",16],{}],["split",1,[{"axis":[1,0]},16],{}]]}');
CREATE INDEX trials_by_task ON trials (task, target, created, id, status, seconds, predicted);
CREATE INDEX trials_by_age ON trials (created);
CREATE INDEX winners_by_task ON winners (task, target, retired, seconds);
CREATE INDEX decisions_by_target ON decisions (target, retired);
CREATE INDEX mixtures_by_model ON mixtures (model, target);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('trials',3);
COMMIT;
