-- Messages not yet delivered. Times are Unix milliseconds by the database's clock.
CREATE TABLE ballast_outbox (
    id         {serial},
    topic      TEXT NOT NULL,
    part       TEXT NOT NULL,
    name       TEXT NOT NULL,
    payload    {bytes} NOT NULL,
    -- a JSON object of strings
    metadata   TEXT NOT NULL,
    run_id     TEXT,
    subject    TEXT,
    created_at BIGINT NOT NULL,
    -- when a relay may next take it; NULL unless it is first in its partition and not dead
    due_at     BIGINT,
    -- the fencing token of the relay that last took it
    token      BIGINT NOT NULL DEFAULT 0,
    failures   BIGINT NOT NULL DEFAULT 0,
    dead       BIGINT NOT NULL DEFAULT 0,
    last_error TEXT
);
CREATE INDEX ballast_outbox_in_order ON ballast_outbox (topic, part, id);
CREATE INDEX ballast_outbox_due ON ballast_outbox (topic, due_at) WHERE due_at IS NOT NULL;
