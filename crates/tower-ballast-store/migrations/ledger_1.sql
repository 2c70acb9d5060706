-- The ledger. Rows are only ever inserted.
CREATE TABLE ballast_ledger (
    -- 1, 2, 3 and so on, with no gaps
    seq  BIGINT PRIMARY KEY,
    -- A JSON object, which repeats seq and holds the hash of the row before
    body TEXT NOT NULL,
    -- SHA-256 of body, in hexadecimal
    hash TEXT NOT NULL
);
