-- For psql. Lines of output that begin with "seen" are compared.
\set applied 'SELECT pglogical.wait_slot_confirm_lsn(NULL, NULL);'

\c :provider
SELECT pglogical.create_node(node_name := :'provider_node', dsn := :'provider');
CREATE TABLE orders (id serial PRIMARY KEY, item text, qty int);
CREATE TABLE people (id int PRIMARY KEY, name text, secret text);
CREATE TABLE log (line text);
CREATE TABLE kept (id int PRIMARY KEY, v int);
INSERT INTO orders (item, qty) VALUES ('nail', 10), ('screw', 20), ('glue', 1);
INSERT INTO people VALUES (1, 'one', 'a'), (2, 'two', 'b'), (11, 'eleven', 'c');
SELECT pglogical.create_replication_set('no_deletes', replicate_delete := false);
SELECT pglogical.replication_set_add_table('default', 'orders');
SELECT pglogical.replication_set_add_table(set_name := 'default', relation := 'people', columns := '{id,name}', row_filter := 'id < 10');
SELECT pglogical.replication_set_add_table('default_insert_only', 'log');
SELECT pglogical.replication_set_add_table('no_deletes', 'kept');
SELECT pglogical.replication_set_add_sequence('default', 'orders_id_seq');
SELECT 'seen', nspname, relname, set_name FROM pglogical.tables ORDER BY 3;
SELECT 'seen', set_name, replicate_insert, replicate_update, replicate_delete, replicate_truncate FROM pglogical.replication_set ORDER BY 2;
SELECT 'seen', nspname, relname, att_list, has_row_filter FROM pglogical.show_repset_table_info('people', '{default}');

\c :subscriber
SELECT pglogical.create_node(:'subscriber_node', :'subscriber');
CREATE TABLE orders (qty int, id serial PRIMARY KEY, item text, note text DEFAULT 'ours');
CREATE TABLE people (id int PRIMARY KEY, name text, secret text);
CREATE TABLE log (line text);
CREATE TABLE kept (id int PRIMARY KEY, v int);
SELECT pglogical.create_subscription(subscription_name := 'sub', provider_dsn := :'provider',
  replication_sets := '{default,default_insert_only,ddl_sql,no_deletes}', forward_origins := '{}');
SELECT pglogical.wait_for_subscription_sync_complete('sub');
INSERT INTO orders VALUES (0, 4, 'local');
DELETE FROM orders WHERE id = 3;

\c :provider
INSERT INTO orders (item, qty) VALUES ('clash', 4), ('bolt', 5);
UPDATE orders SET qty = qty + 1;
UPDATE orders SET id = 50 WHERE id = 5;
DELETE FROM orders WHERE id = 1;
INSERT INTO people VALUES (3, 'three', 'd'), (12, 'twelve', 'e');
UPDATE people SET name = upper(name);
INSERT INTO log VALUES ('gone');
TRUNCATE log;
INSERT INTO log VALUES ('same'), ('same');
INSERT INTO kept VALUES (1, 1), (2, 2);
UPDATE kept SET v = 9 WHERE id = 2;
DELETE FROM kept;
SELECT pglogical.replicate_ddl_command('CREATE TABLE public.later (id int PRIMARY KEY, v text); ALTER TABLE public.log ADD n int DEFAULT 7');
INSERT INTO later VALUES (1, 'before');
SELECT pglogical.replication_set_add_table('default', 'later', synchronize_data := true);
SELECT pglogical.synchronize_sequence('orders_id_seq');
:applied

\c :subscriber
SELECT pglogical.wait_for_table_sync_complete('sub', 'later');
SELECT pglogical.alter_subscription_remove_replication_set('sub', 'default_insert_only');
SELECT 'seen', subscription_name, replication_sets FROM pglogical.show_subscription_status();
SELECT 'seen', sub_name, sub_enabled, sub_apply_delay FROM pglogical.subscription;

\c :provider
SELECT pg_sleep(2);
INSERT INTO later VALUES (2, 'after');
SELECT pglogical.replication_set_remove_table('no_deletes', 'kept');
INSERT INTO kept VALUES (3, 3);
:applied

\c :subscriber
SELECT 'seen', * FROM orders ORDER BY id;
SELECT 'seen', * FROM people ORDER BY id;
SELECT 'seen', * FROM log;
SELECT 'seen', * FROM kept ORDER BY id;
SELECT 'seen', * FROM later ORDER BY id;
SELECT 'seen', nextval('orders_id_seq') > 1000;
SELECT 'seen', status FROM pglogical.show_subscription_status('sub');
SELECT 'seen', pglogical.drop_subscription('sub');
