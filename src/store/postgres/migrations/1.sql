-- Text that users chose is held as bytea, which can hold any character and sorts as Rust does.

CREATE TABLE store (
    format_version bigint NOT NULL,
    key_check text NOT NULL,
    history_bytes bigint NOT NULL DEFAULT 0
);

-- One row. Whoever appends holds its lock until the commit, which makes the order of the log the order of commits.
CREATE TABLE log (
    head bigint NOT NULL DEFAULT 0,
    trimmed bigint NOT NULL DEFAULT 0,
    accepted_at bigint NOT NULL DEFAULT 0,
    epochs bytea NOT NULL,
    -- What `incarnation()` was when the latest epoch began.
    incarnation text NOT NULL,
    segment bigint NOT NULL DEFAULT 0,
    -- The size of all segments, and of those that were dropped.
    written bigint NOT NULL DEFAULT 0,
    dropped bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 10);

-- It changes whenever the database may have lost its latest commits: at a restart, a failover or a restore.
CREATE FUNCTION incarnation() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT extract(epoch FROM pg_postmaster_start_time()) || '/' || 'log'::regclass::oid
$$;

-- A segment holds the events after `number`, in one partition of each of the next two tables.
CREATE TABLE segments (
    number bigint PRIMARY KEY,
    written_before bigint NOT NULL,
    began timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE events (
    segment bigint NOT NULL,
    last_position bigint NOT NULL,
    packed bytea NOT NULL
) PARTITION BY LIST (segment);
ALTER TABLE events ALTER packed SET STORAGE EXTERNAL;
CREATE INDEX ON events (last_position);

CREATE TABLE postings (
    segment bigint NOT NULL,
    index_key bigint NOT NULL,
    last_position bigint NOT NULL,
    positions bigint[] NOT NULL
) PARTITION BY LIST (segment);
CREATE INDEX ON postings (index_key, last_position);

CREATE FUNCTION begin_segment(_number bigint, _written bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('CREATE TABLE events_%s PARTITION OF events FOR VALUES IN (%1$s)', _number);
    EXECUTE format('CREATE TABLE postings_%s PARTITION OF postings FOR VALUES IN (%1$s)', _number);
    INSERT INTO segments VALUES (_number, _written);
    UPDATE log SET segment = _number;
END $$;

CREATE TABLE history (
    is_failure boolean NOT NULL,
    first_position bigint NOT NULL,
    last_position bigint NOT NULL,
    packed bytea NOT NULL
);
ALTER TABLE history ALTER packed SET STORAGE EXTERNAL;
CREATE INDEX ON history (is_failure, last_position);

-- Forgets the events up to `_through`, seals a segment that is `_age` seconds old, and drops those that are spent.
CREATE FUNCTION trim_log(_through bigint, _age float8) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    state log;
    must_seal boolean;
    spent record;
BEGIN
    IF NOT pg_try_advisory_xact_lock('log'::regclass::oid::bigint) THEN
        RETURN;
    END IF;
    UPDATE log SET trimmed = least(_through, head) WHERE trimmed < least(_through, head);
    SELECT head > segment AND extract(epoch FROM now() - began) >= _age INTO must_seal
    FROM log JOIN segments ON number = segment;
    IF NOT must_seal AND (SELECT count(*) FROM segments, log WHERE number <= trimmed) < 2 THEN
        RETURN;
    END IF;
    SELECT * INTO state FROM log FOR UPDATE;
    -- Appends wait meanwhile, so behind a long reader such as pg_dump the work is left to a later call.
    SET LOCAL lock_timeout = '10ms';
    BEGIN
        LOCK ONLY events, ONLY postings;
    EXCEPTION WHEN lock_not_available THEN
        RETURN;
    END;
    SET LOCAL lock_timeout = '2s';
    IF must_seal THEN
        PERFORM begin_segment(state.head, state.written);
    END IF;
    FOR spent IN SELECT * FROM (
        SELECT number, lead(number) OVER later AS last, lead(written_before) OVER later AS written
        FROM segments WINDOW later AS (ORDER BY number)
    ) AS sealed WHERE last <= state.trimmed LOOP
        UPDATE log SET dropped = greatest(dropped, spent.written);
        EXECUTE format('DROP TABLE events_%s, postings_%1$s', spent.number);
        DELETE FROM segments WHERE number = spent.number;
    END LOOP;
END $$;

-- Drops the history of trimmed events, and what is beyond `_most` bytes, old successes first.
CREATE FUNCTION trim_history(_most bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    freed bigint;
BEGIN
    IF NOT pg_try_advisory_xact_lock('history'::regclass::oid::bigint) THEN
        RETURN;
    END IF;
    WITH gone AS (
        DELETE FROM history WHERE is_failure IN (false, true) AND last_position <= (SELECT trimmed FROM log)
        RETURNING length(packed) AS bytes
    ) SELECT sum(bytes) INTO freed FROM gone;
    LOOP
        UPDATE store SET history_bytes = history_bytes - freed WHERE freed > 0;
        EXIT WHEN (SELECT history_bytes <= _most FROM store);
        DELETE FROM history WHERE ctid = (SELECT ctid FROM history ORDER BY is_failure, last_position LIMIT 1)
        RETURNING length(packed) INTO freed;
        EXIT WHEN NOT FOUND;
    END LOOP;
END $$;

CREATE TABLE subscriptions (
    id bytea PRIMARY KEY,
    partition_number smallint NOT NULL,
    -- The organization in which it takes up room, if it does.
    organization bytea,
    revision bigint NOT NULL,
    generation bigint NOT NULL,
    tags bytea[] NOT NULL,
    sealed bytea NOT NULL,
    progress bytea
) WITH (fillfactor = 80);
CREATE INDEX ON subscriptions (partition_number);
CREATE INDEX ON subscriptions USING gin (tags) WITH (fastupdate = off);

CREATE TABLE room (
    organization bytea PRIMARY KEY,
    taken bigint NOT NULL
);

-- Replaces the subscription `_id`, if it has the revision `_old`. Without `_sealed` it is removed.
CREATE FUNCTION write_subscription(
    _id bytea, _partition smallint, _old bigint, _limit bigint, _organization bytea,
    _revision bigint, _generation bigint, _tags bytea[], _sealed bytea, _first_progress bytea
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    stored record;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(_id::text, 0));
    SELECT revision, organization INTO stored FROM subscriptions WHERE id = _id FOR UPDATE;
    IF stored.revision IS DISTINCT FROM _old THEN
        RETURN 'conflict';
    END IF;
    IF stored.organization IS DISTINCT FROM _organization THEN
        IF _organization IS NOT NULL THEN
            INSERT INTO room VALUES (_organization, 0) ON CONFLICT DO NOTHING;
            UPDATE room SET taken = taken + 1 WHERE organization = _organization AND taken < _limit;
            IF NOT FOUND THEN
                RETURN 'no_room';
            END IF;
        END IF;
        UPDATE room SET taken = taken - 1 WHERE organization = stored.organization;
    END IF;
    IF _sealed IS NULL THEN
        DELETE FROM subscriptions WHERE id = _id;
    ELSE
        INSERT INTO subscriptions AS kept
        VALUES (_id, _partition, _organization, _revision, _generation, _tags, _sealed, _first_progress)
        ON CONFLICT (id) DO UPDATE SET
            organization = _organization, revision = _revision, generation = _generation, tags = _tags, sealed = _sealed,
            progress = CASE WHEN kept.generation = _generation THEN kept.progress ELSE _first_progress END;
    END IF;
    RETURN 'done';
END $$;

CREATE TABLE documents (
    kind text NOT NULL,
    id bytea NOT NULL,
    tags bytea[] NOT NULL,
    body bytea NOT NULL,
    PRIMARY KEY (kind, id)
);
CREATE INDEX ON documents USING gin (tags) WITH (fastupdate = off);

CREATE UNLOGGED TABLE turns (
    id bytea PRIMARY KEY,
    full_at bigint NOT NULL
);

-- A row is a node's lease on all of its partitions.
CREATE TABLE nodes (
    id bigint PRIMARY KEY,
    address text NOT NULL,
    joined timestamptz NOT NULL DEFAULT now(),
    expires timestamptz NOT NULL,
    catalog_hash text NOT NULL,
    -- The types and filters that it knows.
    vocabulary text[] NOT NULL,
    is_leaving boolean NOT NULL DEFAULT false
);

-- Whether the server has been up long enough for every live node to have connected again.
CREATE FUNCTION is_steady() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT now() > pg_postmaster_start_time() + interval '4 seconds'
$$;

CREATE TABLE partitions (
    number smallint PRIMARY KEY,
    node bigint REFERENCES nodes ON DELETE SET NULL,
    -- Raised whenever a node takes the partition.
    fence bigint NOT NULL DEFAULT 0,
    routed bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 30);

CREATE FUNCTION store_checkpoint(
    _node bigint, _numbers smallint[], _fences bigint[], _routed bigint,
    _ids bytea[], _generations bigint[], _progress bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    held bigint;
BEGIN
    UPDATE partitions SET routed = greatest(routed, _routed) FROM unnest(_numbers, _fences) AS claimed (number, fence)
    WHERE node = _node AND (partitions.number, partitions.fence) = (claimed.number, claimed.fence);
    GET DIAGNOSTICS held = ROW_COUNT;
    IF held < cardinality(_numbers) THEN
        RAISE 'the checkpoint is refused, because this node has lost its lease';
    END IF;
    UPDATE subscriptions SET progress = changed.progress
    FROM unnest(_ids, _generations, _progress) AS changed (id, generation, progress)
    WHERE (subscriptions.id, subscriptions.generation) = (changed.id, changed.generation);
END $$;

-- Commands and their replies, until the node that they are for takes them.
CREATE UNLOGGED TABLE mail (
    recipient bigint NOT NULL,
    body text NOT NULL
);
CREATE INDEX ON mail (recipient);
