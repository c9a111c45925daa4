import { isUtf8 } from 'node:buffer';
import { type Bytes, NO_BYTES, toBuffer } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';

// Redis keeps bitmaps and HyperLogLogs as strings. Their commands work on no chunked string, so those must not be chunked.

/** A `document` is text, or a file of a known format. Anything else may be a bitmap, which has no mark to know it by. */
export type StringContent = 'document' | 'HyperLogLog' | 'maybe a bitmap';

const SAMPLE_BYTES = 256;
/** The first bytes of gzip, zstd, ZIP, PNG, JPEG and PDF, and of what Java and Python serialize. */
const FILE_STARTS = [
  '1f8b08',
  '28b52ffd',
  '504b0304',
  '89504e47',
  'ffd8ff',
  '25504446',
  'aced0005',
  '800495',
  '800595',
];
/** "HYLL", its encoding, and three bytes that are always zero. */
const HYPERLOGLOG_STARTS = ['48594c4c00000000', '48594c4c01000000'];
/** At either end of a sample: the bytes of a character that may have been cut in two. */
const CUT_CHARACTERS = /^[\x80-\xbf]{1,3}|[\xc0-\xf7][\x80-\xbf]{0,2}$/g;

/** Empty if the server refuses, as it does when the key is no longer a string. */
export async function bytesOf(
  connection: Connection,
  key: Bytes,
  first: number,
  last: number,
): Promise<Bytes> {
  try {
    return await connection.call<Bytes>('GETRANGE', key, first, last);
  } catch (error) {
    if (isReplyError(error)) return NO_BYTES;
    throw error;
  }
}

function isText(sample: Bytes): boolean {
  const hasControls = /[^\t\n\r -~\x80-\xff]/.test(sample);
  return !hasControls && isUtf8(toBuffer(sample.replace(CUT_CHARACTERS, '') as Bytes));
}

/** Judges a plain string of `size` bytes by its start, its middle and its end. */
export async function contentOf(connection: Connection, key: Bytes, size: number): Promise<StringContent> {
  const offsets = [0, Math.floor(size / 2), Math.max(0, size - SAMPLE_BYTES)];
  const samples = await Promise.all(offsets.map((at) => bytesOf(connection, key, at, at + SAMPLE_BYTES - 1)));
  const start = toBuffer(samples[0]!).toString('hex');
  const startsWithAny = (marks: string[]): boolean => marks.some((mark) => start.startsWith(mark));
  if (startsWithAny(HYPERLOGLOG_STARTS)) return 'HyperLogLog';
  return startsWithAny(FILE_STARTS) || samples.every(isText) ? 'document' : 'maybe a bitmap';
}
