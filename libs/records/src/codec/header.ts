// The order and spelling of a transaction record's first fields. Any JSON with these fields is a valid record, but the
// writer always uses this layout, so that readers can check a run of small transactions without parsing them.
//
//   {"v":1,"seq":7,"kind":"transaction","node":"a","origin":"a","epoch":1,"catalog":3,"xid":771,"lsn":"0/16B3748",
//    "prev":"0/16B3600","time":"2026-01-02T03:04:05.678901Z","after":{},"part":0,"last":true,"changes":[…]}
import { FORMAT_VERSION, type TransactionRecord } from '../record';
import { type Bytes, bytesOf } from './words';

const [AFTER, ONLY_PART] = ['","after":{', ',"part":0,"last":true,"changes":['];

/** Each is the text that comes before the value that it is named for. */
export const HEADER = {
  seq: bytesOf(`{"v":${FORMAT_VERSION},"seq":`),
  lsn: bytesOf(',"lsn":"'),
  prev: bytesOf('","prev":"'),
  time: bytesOf('","time":"'),
  timeWithoutPrev: bytesOf('","prev":null,"time":"'),
  after: bytesOf(AFTER),
  /** In a record that is a whole transaction. */
  changes: bytesOf(ONLY_PART),
  /** From the end of the time, if the transaction also waits for no other topic and has no DDL. */
  changesAfterTime: bytesOf(`${AFTER}}${ONLY_PART}`),
};

export const TIME_BYTES = '2026-01-02T03:04:05.678901Z'.length;

/** The text between the values of `seq` and `xid`, which neighbouring transactions mostly share. */
export const sharedFields = ({
  node,
  origin,
  epoch,
  catalog,
}: Pick<TransactionRecord, 'node' | 'origin' | 'epoch' | 'catalog'>): Bytes =>
  bytesOf(`,${JSON.stringify({ kind: 'transaction', node, origin, epoch, catalog }).slice(1, -1)},"xid":`);
