-- Runs and replays of jobs. A run is its journal; the first table indexes it and holds its lease.
CREATE TABLE ballast_runs (
    number      {serial},
    id          TEXT NOT NULL UNIQUE,
    job         TEXT NOT NULL,
    -- the run that this one replays
    original    TEXT,
    state       TEXT NOT NULL,
    created_at  BIGINT NOT NULL,
    holder      TEXT,
    token       BIGINT NOT NULL DEFAULT 0,
    lease_until BIGINT NOT NULL DEFAULT 0
);
CREATE INDEX ballast_runs_by_original ON ballast_runs (original) WHERE original IS NOT NULL;
CREATE TABLE ballast_run_entries (
    run_id TEXT NOT NULL REFERENCES ballast_runs (id),
    seq    BIGINT NOT NULL,
    entry  TEXT NOT NULL,
    PRIMARY KEY (run_id, seq)
);
