import { isUtf8 } from 'node:buffer';
import { type Bytes, NO_BYTES, toBuffer } from '../redis/bytes';
import type { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { infoFields, infoOfPrimaries, owns } from '../redis/nodes';
import { slotOf } from '../redis/slots';

// A chunked string is read and written whole. So a bitmap, a HyperLogLog or a text that is changed in place must not be chunked.

/**
 * What a string seems to hold. Only a `document` is safe to chunk. A bitmap and a log have no header that identifies
 * them, so those are guesses.
 */
export type StringContent = 'document' | 'HyperLogLog' | 'maybe a bitmap' | 'maybe a log';

/** The commands that use a string as a bitmap, and those that edit one in place, spelt as in INFO COMMANDSTATS. */
const BIT_COMMANDS = ['bitcount', 'bitfield', 'bitfield_ro', 'bitop', 'bitpos', 'getbit', 'setbit'];
const TEXT_EDITS = ['append', 'setrange'];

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

/** A range of a string's bytes. Empty if the server refuses GETRANGE, as it does when the key is no longer a string. */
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

function withWholeCharacters(sample: Bytes): Bytes {
  return sample.replace(CUT_CHARACTERS, '') as Bytes;
}

function isText(sample: Bytes): boolean {
  const hasControls = /[^\t\n\r -~\x80-\xff]/.test(sample);
  return !hasControls && isUtf8(toBuffer(withWholeCharacters(sample)));
}

/**
 * Whether a sample of text has multi-byte UTF-8 characters. That tells real text from a bitmap or a packed array of
 * numbers, whose bytes may all be printable by chance, but do not form such characters.
 */
function hasWideCharacters(sample: Bytes): boolean {
  return /[\x80-\xff]/.test(withWholeCharacters(sample));
}

/** Whether a text looks like one JSON or XML document. One with a record on each line is a log. */
function isEnclosed(samples: Bytes[]): boolean {
  const text = samples.join('').trim();
  const ends = text.charAt(0) + text.slice(-1);
  return ['{}', '[]', '<>'].includes(ends) && !/[}\]]\r?\n[{[]/.test(text);
}

/**
 * Resolves to a test of whether the key's server may have run any of the given commands, on any key, since its
 * statistics were last reset. If the server gives no statistics, the test is always true.
 */
async function historyAt(connection: Connection, key: Bytes): Promise<(commands: string[]) => boolean> {
  const nodes = await infoOfPrimaries(connection, 'COMMANDSTATS');
  const counts = nodes.find((node) => owns(node, slotOf(key)))?.info ?? {};
  // The samples were just read with GETRANGE, so a server that has no count for it gives no statistics.
  const isUnknown = counts.cmdstat_getrange === undefined;
  const hasRun = (command: string): boolean => Number(infoFields(counts[`cmdstat_${command}`]).calls) > 0;
  return (commands) => isUnknown || commands.some(hasRun);
}

/** Judges a plain string of `size` bytes by its start, its middle and its end, and by the commands that its server gets. */
export async function contentOf(connection: Connection, key: Bytes, size: number): Promise<StringContent> {
  const offsets = [0, Math.floor(size / 2), Math.max(0, size - SAMPLE_BYTES)];
  const samples = await Promise.all(offsets.map((at) => bytesOf(connection, key, at, at + SAMPLE_BYTES - 1)));
  const start = toBuffer(samples[0]!).toString('hex');
  const startsWithAny = (marks: string[]): boolean => marks.some((mark) => start.startsWith(mark));
  if (startsWithAny(HYPERLOGLOG_STARTS)) return 'HyperLogLog';
  if (startsWithAny(FILE_STARTS)) return 'document';
  if (!samples.every(isText)) return 'maybe a bitmap';
  if (isEnclosed(samples)) return 'document';

  const mayHaveRun = await historyAt(connection, key);
  if (mayHaveRun(BIT_COMMANDS) && !samples.some(hasWideCharacters)) return 'maybe a bitmap';
  return mayHaveRun(TEXT_EDITS) ? 'maybe a log' : 'document';
}
