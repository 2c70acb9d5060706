-- Each process's lease on the limits that a fleet shares. Losing a row loses nothing for long.
CREATE TABLE ballast_shares (
    -- The service, its operation and the node, as a JSON list
    quota         TEXT NOT NULL,
    -- Drawn at random by each process
    holder        TEXT NOT NULL,
    -- Unix milliseconds by the database's clock
    expires_at    BIGINT NOT NULL,
    -- Billionths of each limit
    wanted_rate   BIGINT NOT NULL,
    wanted_tokens BIGINT NOT NULL,
    wanted_slots  BIGINT NOT NULL,
    held_rate     BIGINT NOT NULL,
    held_tokens   BIGINT NOT NULL,
    held_slots    BIGINT NOT NULL,
    PRIMARY KEY (quota, holder)
);
