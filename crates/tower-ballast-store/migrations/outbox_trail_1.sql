-- The node at which a message may have been delivered. It goes to no other. This is a component of
-- its own, so that release 0.2.0 can still open the database during an upgrade.
ALTER TABLE ballast_outbox ADD COLUMN sent_to TEXT;
