-- "walbus verify" pauses a main reader at an exact LSN. A hold counts only while its session has the advisory lock.

CREATE OR REPLACE FUNCTION walbus.held_at(id oid, lane text) RETURNS pg_lsn LANGUAGE sql AS $$
  SELECT lsn FROM walbus.hold h WHERE (sub_id, lane_name) = (id, lane) AND EXISTS (
    SELECT FROM pg_locks l WHERE l.pid = h.pid AND locktype = 'advisory' AND granted AND (classid, objid, objsubid) = (2002873442, 6, 2))
$$;

-- Sets or moves our hold, and says whether the reader has yet to pass it.
CREATE OR REPLACE FUNCTION walbus.hold_reader(id oid, lane text, at pg_lsn) RETURNS boolean LANGUAGE sql AS $$
  SELECT walbus.supersede_readers(id, lane) WHERE NOT EXISTS (
    SELECT FROM walbus.hold WHERE (sub_id, lane_name, pid) = (id, lane, pg_backend_pid()));
  INSERT INTO walbus.hold VALUES (id, lane, at, pg_backend_pid())
    ON CONFLICT (sub_id, lane_name) DO UPDATE SET (lsn, pid, reached) = (at, pg_backend_pid(), false);
  SELECT (position->>'lsn')::pg_lsn <= at FROM walbus.reader_progress WHERE (sub_id, lane_name, reader) = (id, lane, 'main');
$$;
