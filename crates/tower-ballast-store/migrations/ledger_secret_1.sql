-- The key under which the ledger digests its subjects. It has one row, drawn at first use.
CREATE TABLE ballast_ledger_secret (
    secret {bytes} NOT NULL
);
