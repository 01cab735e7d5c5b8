-- Format version 2. The rows of progress are rewritten by the caller, in the same transaction.

-- It has no default, so a node of format 1 cannot join again and write what the others cannot read.
DELETE FROM nodes;
ALTER TABLE nodes ADD COLUMN format_version bigint NOT NULL;

ALTER TABLE turns RENAME TO rate_limits;

-- A publication refuses changes to a table without a primary key, unless it may name rows by all their columns.
ALTER TABLE store REPLICA IDENTITY FULL;
ALTER TABLE log REPLICA IDENTITY FULL;
ALTER TABLE history REPLICA IDENTITY FULL;

-- Events and progress carry their own checksums, and subscriptions are sealed.
ALTER TABLE history ADD COLUMN checksum bytea;
UPDATE history SET checksum = sha256(packed);
ALTER TABLE history ALTER checksum SET NOT NULL;

CREATE FUNCTION document_checksum(_kind text, _id bytea, _tags bytea[], _body bytea) RETURNS bytea
LANGUAGE sql STABLE AS $$
    SELECT sha256(convert_to(_kind, 'UTF8') || _id || array_send(_tags) || _body)
$$;

ALTER TABLE documents ADD COLUMN checksum bytea;
UPDATE documents SET checksum = document_checksum(kind, id, tags, body);
ALTER TABLE documents ALTER checksum SET NOT NULL;
