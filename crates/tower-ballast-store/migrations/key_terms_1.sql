-- What binds a key beyond its fingerprint. This is a component of its own, and `keys` stays at
-- version 1, so that release 0.2.0 can still open the database during an upgrade.
ALTER TABLE ballast_keys ADD COLUMN terms TEXT;
-- The token of the claim that wrote the terms. Release 0.2.0 reuses a row without clearing them.
ALTER TABLE ballast_keys ADD COLUMN terms_token BIGINT;
-- The few records whose terms name consents, which a withdrawal has to search.
CREATE INDEX ballast_keys_with_grants ON ballast_keys (purged) WHERE terms LIKE '%"grants":[%';

-- Release 0.2.0 would run unknown work again under the caller's own key, and at any node. So it may
-- not take over a live record that has terms: it finds the key taken, and answers 409.
{on_postgres} CREATE OR REPLACE FUNCTION ballast_skip_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER ballast_keys_keep_terms BEFORE UPDATE OF claimed_at ON ballast_keys FOR EACH ROW
WHEN (OLD.terms_token = OLD.token AND NEW.terms_token <> NEW.token
      AND (OLD.expires_at IS NULL OR OLD.expires_at > NEW.claimed_at))
{on_postgres} EXECUTE FUNCTION ballast_skip_row();
{on_sqlite} BEGIN SELECT RAISE(IGNORE); END;
