-- Consent as it stands now; its history is in the ledger.
CREATE TABLE ballast_consent (
    subject    TEXT NOT NULL,
    -- '*' is every purpose
    purpose    TEXT NOT NULL,
    -- 0 once withdrawn
    granted    BIGINT NOT NULL,
    -- Unix milliseconds by the database's clock; NULL for a grant that does not expire
    expires_at BIGINT,
    PRIMARY KEY (subject, purpose)
);
