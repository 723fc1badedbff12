-- What Turnstile keeps in PostgreSQL. A process runs this file if it finds a table or the procedure missing.

BEGIN ISOLATION LEVEL READ COMMITTED;

-- Processes start together, and IF NOT EXISTS does not see what another has yet to commit. So take turns.
SELECT pg_advisory_xact_lock(hashtext('turnstile'), -1);

CREATE TABLE IF NOT EXISTS turnstile_format (version integer NOT NULL);
INSERT INTO turnstile_format SELECT 1 WHERE NOT EXISTS (SELECT FROM turnstile_format);

-- Names are bytea, because text cannot hold NUL and depends on the database's encoding and collation.
CREATE TABLE IF NOT EXISTS turnstile_folders (folder bytea PRIMARY KEY, expires timestamptz NOT NULL);
CREATE INDEX IF NOT EXISTS turnstile_folders_by_expiry ON turnstile_folders (expires);

-- The named values of each folder. A transaction must lock the folder's row before it changes them.
CREATE TABLE IF NOT EXISTS turnstile_entries (
    folder bytea,
    name bytea,
    value bytea NOT NULL,
    PRIMARY KEY (folder, name)
);

-- The default compression takes seconds for a large value, so use lz4, or else none.
DO $$ BEGIN
    ALTER TABLE turnstile_entries ALTER value SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE turnstile_entries ALTER value SET STORAGE EXTERNAL;
END $$;

-- A whole write, in one round trip. It commits by itself, so no lock ever waits for the client.
--
-- Writes cannot deadlock, because all take their locks in the same order, and wait for none after that. First
-- come advisory locks on the names of the folders that a write expects or alters, and then the folders' rows.
--
-- Two releases share a database during an upgrade. To change this procedure, give it the next number.
CREATE OR REPLACE PROCEDURE turnstile_write_1(
    expected_folders bytea[], expected_names bytea[], expected_values bytea[],
    cleared bytea[],
    removed_folders bytea[], removed_names bytea[],
    put_folders bytea[], put_names bytea[], put_values bytea[],
    renewed bytea[], ttls interval[], slack float8,
    INOUT applied boolean DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    altered bytea[] := cleared || removed_folders || put_folders;
    moment timestamptz;
BEGIN
    -- Whatever the database's default, each statement must see what was committed while we waited.
    COMMIT;
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    -- While the server waits for a lock, it does not notice that the client has left. So limit the wait.
    SET LOCAL lock_timeout = '10s';
    -- Query plans are cached, and one that was made while the tables were small would keep scanning them.
    SET LOCAL enable_seqscan = off;
    SET LOCAL plan_cache_mode = force_generic_plan;

    -- A folder that does not exist has no row to lock, so lock a hash of its name. The hashes are limited
    -- to 2,048, because the server's lock table has room for few more.
    PERFORM pg_advisory_xact_lock(hashtext('turnstile'), slot)
    FROM (
        SELECT DISTINCT hashtext(encode(folder, 'hex')) & 2047 AS slot
        FROM unnest(expected_folders || altered) AS folder ORDER BY slot
    ) AS slots;

    -- A renewal waits for a row only if the folder would otherwise expire sooner than was asked.
    moment := clock_timestamp();
    PERFORM FROM turnstile_folders
    WHERE folder = ANY (altered || ARRAY(
        SELECT folder FROM unnest(renewed, ttls) AS asked (folder, ttl) JOIN turnstile_folders USING (folder)
        WHERE expires < moment + ttl
    ))
    ORDER BY folder FOR UPDATE;

    moment := clock_timestamp();
    applied := NOT EXISTS (
        SELECT FROM unnest(expected_folders, expected_names, expected_values) AS expected (folder, name, value)
        WHERE expected.value IS DISTINCT FROM (
            SELECT value FROM turnstile_entries JOIN turnstile_folders USING (folder)
            WHERE folder = expected.folder AND name = expected.name AND expires > moment
        )
    );
    IF NOT applied THEN
        ROLLBACK;
        RETURN;
    END IF;

    -- Delete the cleared folders, and also the expired ones, or a put would bring their old values back.
    WITH gone AS (
        DELETE FROM turnstile_folders
        WHERE folder = ANY (altered) AND (folder = ANY (cleared) OR expires <= moment)
        RETURNING folder
    )
    DELETE FROM turnstile_entries WHERE folder = ANY (ARRAY(SELECT folder FROM gone));

    DELETE FROM turnstile_entries
    WHERE (folder, name) IN (SELECT * FROM unnest(removed_folders, removed_names));

    INSERT INTO turnstile_folders
    SELECT folder, moment + ttl * slack FROM unnest(renewed, ttls) AS asked (folder, ttl)
    WHERE folder IN (SELECT unnest(put_folders))
        AND NOT EXISTS (SELECT FROM turnstile_folders WHERE folder = asked.folder);

    INSERT INTO turnstile_entries SELECT * FROM unnest(put_folders, put_names, put_values)
    ON CONFLICT (folder, name) DO UPDATE SET value = excluded.value;

    -- Renew a folder early, once half of its slack is used up, and skip it if another write has it locked.
    -- So a folder in steady use never gets close enough to expiry for a renewal to wait for its row above.
    UPDATE turnstile_folders SET expires = moment + due.ttl * slack
    FROM (
        SELECT folder, ttl FROM unnest(renewed, ttls) AS asked (folder, ttl) JOIN turnstile_folders USING (folder)
        WHERE expires > moment AND expires < moment + ttl * (1 + slack) / 2
        FOR UPDATE OF turnstile_folders SKIP LOCKED
    ) AS due
    WHERE turnstile_folders.folder = due.folder;

    COMMIT;
END $$;

COMMIT;
