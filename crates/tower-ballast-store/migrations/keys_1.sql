-- Idempotency records. Times are Unix milliseconds by the database's clock.
CREATE TABLE ballast_keys (
    service     TEXT NOT NULL,
    scope       TEXT NOT NULL,
    name        TEXT NOT NULL,
    fingerprint {bytes} NOT NULL,
    -- running, done, too-large, no-result, purged, unknown or released
    state       TEXT NOT NULL,
    token       BIGINT NOT NULL,
    -- 1 if the work may run again once its owner is lost
    rerun       BIGINT NOT NULL,
    subject     TEXT,
    -- 1 once the subject's results have been purged, so that a late one is not kept
    purged      BIGINT NOT NULL,
    ttl         BIGINT NOT NULL,
    claimed_at  BIGINT NOT NULL,
    lease_until BIGINT NOT NULL,
    -- NULL while the record must be kept whatever its age
    expires_at  BIGINT,
    result      {bytes},
    PRIMARY KEY (service, scope, name)
);
CREATE INDEX ballast_keys_by_expiry ON ballast_keys (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX ballast_keys_by_subject ON ballast_keys (subject) WHERE subject IS NOT NULL;
