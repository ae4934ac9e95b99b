#!/bin/sh
# Makes the two databases nodes, and subscribes one to the other. Safe to repeat.
set -e
walbus init --database "$PROVIDER" --node shop
walbus init --database "$SUBSCRIBER" --node reports
psql "$PROVIDER" -v ON_ERROR_STOP=1 <<'SQL'
CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, item text NOT NULL, placed_at timestamptz NOT NULL DEFAULT now());
INSERT INTO orders (item) VALUES ('a first order');
SELECT walbus.replication_set_add_all_tables('default', '{public}');
SQL
psql "$SUBSCRIBER" -v ON_ERROR_STOP=1 -v provider="$PROVIDER" <<'SQL'
SELECT walbus.create_subscription('from_shop', :'provider', synchronize_structure := true)
WHERE NOT EXISTS (SELECT FROM walbus.subscription);
SQL
