export const SAMPLE_SCHEMA =
  'CREATE TABLE t (id int PRIMARY KEY, v text, ok boolean); CREATE TABLE log (line text); CREATE SEQUENCE s';
export const SAMPLE_SETS = 'default,default_insert_only,ddl_sql';
export const sampleNode = (version) => `sample_${version.replaceAll('.', '_')}`;
